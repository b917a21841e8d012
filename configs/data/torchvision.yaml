# Any of torchvision's classification sets.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.TorchvisionDataModule
name: ???
root: data
download: true
arguments: null
