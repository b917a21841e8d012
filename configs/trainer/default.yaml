# Any other argument of the Trainer works too: trainer.precision=bf16-mixed
_target_: lightning.pytorch.Trainer
accelerator: auto
devices: 1
max_epochs: 10
log_every_n_steps: 10
enable_model_summary: false
