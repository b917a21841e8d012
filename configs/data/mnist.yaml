defaults:
  - torchvision
  - _self_

name: MNIST
batch_size: 128
