# Shapes that are drawn on first use.
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.app.demo.DemoDataModule
root: null # the user's cache folder
image_size: 32
train_transform:
  - _target_: torchvision.transforms.v2.RandomResizedCrop
    size: ${data.image_size}
    scale: [0.6, 1.0]
  - _target_: torchvision.transforms.v2.RandomHorizontalFlip
  - _target_: torchvision.transforms.ToTensor
  - _target_: torchvision.transforms.v2.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
