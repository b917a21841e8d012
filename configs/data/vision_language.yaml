# A manifest with prompts, through a transformers processor.
defaults:
  - manifest
  - _self_

_target_: datamodules.VisionLanguageDataModule
processor: ???
prompts: null
processor_options: null
batch_size: 8
