_target_: datamodules.app.models.Segmenter
lr: 0.003
