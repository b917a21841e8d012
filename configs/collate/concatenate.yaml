# @package data.collate_fn
_target_: datamodules.collate.Concatenate
