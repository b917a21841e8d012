"""Times datamodules beside its peers: `python -m benchmarks --help`."""
