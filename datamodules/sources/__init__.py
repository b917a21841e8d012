"""Each way that people keep data, read into a sample table."""
