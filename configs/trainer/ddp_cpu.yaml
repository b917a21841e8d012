# Two ranks on the CPU, to try DDP anywhere.
defaults:
  - default
  - _self_

accelerator: cpu
strategy: ddp
devices: 2
num_nodes: 1
