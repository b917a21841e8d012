defaults:
  - torchvision
  - _self_

name: CIFAR100
batch_size: 128
