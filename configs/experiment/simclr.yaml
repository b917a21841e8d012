# @package _global_
# Train a small CNN without its labels, and score it by nearest neighbours: experiment=simclr data=cifar10
defaults:
  - override /transform: simclr
  - override /model: simclr

# Milder than on ImageNet, as small images need.
transform:
  least_area: 0.3
  blur: 0

data:
  image_size: 32
  batch_size: 128

trainer:
  max_epochs: 10
