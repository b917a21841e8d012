# @package _global_
# Torchvision's recipe for its IMAGENET1K_V2 ResNets, which trains on smaller crops than it evaluates on.
# It also has collate=mix data.collate_fn.label_smoothing=0.1.
transform:
  eval_size: 224
  eval_resize: 232
  floats:
    - _target_: torchvision.transforms.ToTensor
    - _target_: torchvision.transforms.v2.Normalize
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]

data:
  image_size: 176
  train_transform:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${data.image_size}
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.TrivialAugmentWide
      interpolation: 2 # bilinear
    - ${transform.floats}
    - _target_: torchvision.transforms.v2.RandomErasing
      p: 0.1
  eval_transform:
    - _target_: torchvision.transforms.v2.Resize
      size: ${transform.eval_resize}
    - _target_: torchvision.transforms.v2.CenterCrop
      size: ${transform.eval_size}
    - ${transform.floats}
