_target_: datamodules.app.models.ImageToImage
lr: 0.003
