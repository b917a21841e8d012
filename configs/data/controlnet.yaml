# images/, conditioning_images/ and prompts/, matched by stem.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.PairedImageDataModule
root: ???
folders:
  mask: null
batch_size: 8
ignore: []
