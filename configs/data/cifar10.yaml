defaults:
  - torchvision
  - _self_

name: CIFAR10
batch_size: 128
