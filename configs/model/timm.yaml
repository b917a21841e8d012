_target_: datamodules.app.models.Classifier
backbone: timm/resnet18.a1_in1k
pretrained: true
lr: 0.001
