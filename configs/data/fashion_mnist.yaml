defaults:
  - torchvision
  - _self_

name: FashionMNIST
batch_size: 128
