"""Datasets and streams of the `datasets` library."""
