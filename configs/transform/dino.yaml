# @package _global_
# DINO (Caron et al., 2021): two global views, and eight local ones.
transform:
  local_size: 96
  global_crop:
    _target_: torchvision.transforms.v2.RandomResizedCrop
    size: ${data.image_size}
    scale: [0.4, 1.0]
    interpolation: 3 # bicubic
  colour:
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.8
      transforms:
        - _target_: torchvision.transforms.v2.ColorJitter
          brightness: 0.4
          contrast: 0.4
          saturation: 0.2
          hue: 0.1
    - _target_: torchvision.transforms.v2.RandomGrayscale
      p: 0.2
  blur:
    _target_: torchvision.transforms.v2.GaussianBlur
    kernel_size: 15
  floats:
    - _target_: torchvision.transforms.ToTensor
    - _target_: torchvision.transforms.v2.Normalize
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
  first:
    - ${transform.global_crop}
    - ${transform.colour}
    - ${transform.blur}
    - ${transform.floats}
  second:
    - ${transform.global_crop}
    - ${transform.colour}
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.1
      transforms: ["${transform.blur}"]
    - _target_: torchvision.transforms.v2.RandomSolarize
      threshold: 128
      p: 0.2
    - ${transform.floats}
  local:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${transform.local_size}
      scale: [0.05, 0.4]
      interpolation: 3
    - ${transform.colour}
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.5
      transforms: ["${transform.blur}"]
    - ${transform.floats}

data:
  image_size: 224
  train_transform:
    - _target_: datamodules.Views
      _args_:
        - ${transform.first}
        - ${transform.second}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
        - ${transform.local}
