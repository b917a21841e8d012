# @package _global_
# Fine-tune a pretrained ResNet-18 on a folder: experiment=finetune data.root=photos
defaults:
  - override /data: image_folder
  - override /model: timm

model:
  lr: 0.0005

trainer:
  max_epochs: 10
