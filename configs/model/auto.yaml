# The checkpoint's model, or else the small reference model that suits the data.
_target_: null
lr: null
