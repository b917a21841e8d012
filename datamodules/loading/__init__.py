"""From an order of indices to batches: datasets, collation, workers, and the loader with its resume cursor."""
