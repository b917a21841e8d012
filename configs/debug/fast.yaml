# @package _global_
# One batch of each split.
trainer:
  fast_dev_run: true
