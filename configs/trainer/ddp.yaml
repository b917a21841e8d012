defaults:
  - default
  - _self_

accelerator: gpu
strategy: ddp
devices: auto
num_nodes: 1
