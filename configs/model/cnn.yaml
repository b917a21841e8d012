_target_: datamodules.app.models.Classifier
backbone: cnn
lr: 0.003
