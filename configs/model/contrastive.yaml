_target_: datamodules.app.models.Contrastive
lr: 0.003
