best: # left out if the data has no validation split
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${output_dir}/checkpoints
  filename: best
  monitor: val/loss
  enable_version_counter: false

last:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${output_dir}/checkpoints
  filename: last
  every_n_train_steps: null # a number saves after so many steps, instead of after each epoch
  enable_version_counter: false
