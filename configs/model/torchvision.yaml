_target_: datamodules.app.models.Classifier
backbone: resnet18
pretrained: false
lr: 0.001
