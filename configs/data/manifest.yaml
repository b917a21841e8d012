# Images listed in text, CSV, JSON, JSON Lines, COCO captions or Parquet.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.ManifestDataModule
train: null
val: null
test: null
predict: null
root: null
columns: null
pattern: null
filters: null
split_values: null
box_format: null
encoding: utf-8-sig
storage_options: null
