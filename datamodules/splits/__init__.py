"""A module's samples under one class map, their splits, and what a checkpoint remembers of them."""
