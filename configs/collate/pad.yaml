# @package data.collate_fn
_target_: datamodules.collate.Pad
value: 0
