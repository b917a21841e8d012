# COCO's JSON, YOLO's YAML or folder, or VOC's folder.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.DetectionDataModule
train: null
val: null
test: null
predict: null
root: null
batch_size: 8
