# @package data.collate_fn
_target_: datamodules.collate.Mix
mixup_alpha: 0.2
cutmix_alpha: 1.0
prob: 1.0
switch_prob: 0.5
label_smoothing: 0.0
