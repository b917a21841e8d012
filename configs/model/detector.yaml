_target_: datamodules.app.models.Detector
size: 192
lr: 0.002
