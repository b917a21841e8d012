# Tar shards. Quote a brace pattern twice: "data.train='shards/{000..099}.tar'".
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.WebDatasetDataModule
train: null
val: null
test: null
predict: null
columns: null
pattern: null
filters: null
split_values: null
box_format: null
storage_options: null
