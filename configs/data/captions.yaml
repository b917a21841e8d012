# A .txt file beside each image, or images/ and captions/.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.PairedImageDataModule
root: ???
folders:
  conditioning_image: null
  mask: null
ignore: []
