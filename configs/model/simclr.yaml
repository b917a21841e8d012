_target_: datamodules.app.models.SimCLR
lr: 0.003
temperature: 0.2
