# Other modules as one: data.modules=[{_target_:datamodules.ImageFolderDataModule,root:a},...]
defaults:
  - common/options@_here_
  - _self_

_target_: datamodules.MixedDataModule
modules: ???
weights: null
paired: false
