# @package _global_
# A model that cannot learn three batches has a bug.
trainer:
  overfit_batches: 3
  max_epochs: 50
