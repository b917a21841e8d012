# @package _global_
# Everything in one process and thread, so that pdb stops in your transforms.
data:
  num_workers: 0
  cache: false

trainer:
  accelerator: cpu
  max_epochs: 1
  detect_anomaly: true
