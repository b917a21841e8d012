# @package _global_
# SimCLR (Chen et al., 2020): two views under one recipe.
transform:
  least_area: 0.08
  blur: 0.5 # its probability
  view:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${data.image_size}
      scale: ["${transform.least_area}", 1.0]
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.8
      transforms:
        - _target_: torchvision.transforms.v2.ColorJitter
          brightness: 0.8
          contrast: 0.8
          saturation: 0.8
          hue: 0.2
    - _target_: torchvision.transforms.v2.RandomGrayscale
      p: 0.2
    - _target_: torchvision.transforms.v2.RandomApply
      p: ${transform.blur}
      transforms:
        - _target_: torchvision.transforms.v2.GaussianBlur
          kernel_size: 23
    - _target_: torchvision.transforms.ToTensor
    - _target_: torchvision.transforms.v2.Normalize
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]

data:
  image_size: 224
  train_transform:
    - _target_: datamodules.Views
      _args_: ["${transform.view}", "${transform.view}"]
