# Needs: pip install tensorboard
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${output_dir}
  name: logs
  version: ''
