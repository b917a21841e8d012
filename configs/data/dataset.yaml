# Any torch dataset: give each split a _target_.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.DatasetDataModule
train: null
val: null
test: null
predict: null
shuffle_buffer: 1000
