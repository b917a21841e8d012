# root/<class>/..., root/{train,val,test}/<class>/..., or a flat folder without labels.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.ImageFolderDataModule
root: null
train: null
val: null
test: null
predict: null
columns: null
pattern: null
split_values: null
extensions: null
is_valid_file: null
ignore: []
