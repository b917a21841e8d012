"""Files that list images: text, CSV, JSON and Parquet."""
