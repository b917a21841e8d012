# Conversations, questions or captions, through a transformers processor.
defaults:
  - manifest
  - _self_

_target_: datamodules.VisionLanguageDataModule
processor: ???
prompts: null
batch_size: 8
