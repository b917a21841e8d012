# @package _global_
# DeiT (Touvron et al., 2021), through the timm extra.
# It also has collate=mix data.collate_fn.mixup_alpha=0.8 data.collate_fn.label_smoothing=0.1.
data:
  image_size: 224
  train_transform:
    - _target_: timm.data.create_transform
      input_size: ${data.image_size}
      is_training: true
      interpolation: bicubic
      auto_augment: rand-m9-mstd0.5-inc1
      re_prob: 0.25
      re_mode: pixel
