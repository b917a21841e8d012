# A hub name, a folder, or a builder script.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.HuggingFaceDataModule
path: ???
name: null
streaming: false
columns: null
filters: null
split_values: null
box_format: null
splits: null
load_options: null
shuffle_buffer: 1000
