# images/ and masks/, matched by stem.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.PairedImageDataModule
root: ???
folders:
  conditioning_image: null
batch_size: 16
ignore: []
