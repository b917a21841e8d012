"""The order of an epoch, and each rank's slices of it. Everything here is a pure function of seed and epoch."""
