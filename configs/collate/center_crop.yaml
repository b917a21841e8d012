# @package data.collate_fn
_target_: datamodules.collate.CenterCrop
size: null
