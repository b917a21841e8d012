"""Where work runs: threads, processes, and the memory that results are made in."""
