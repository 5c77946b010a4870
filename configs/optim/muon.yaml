# @package _global_
optim:
  name: muon
  lr: 2.0e-3
  lr_batch_size: 2
  weight_decay: 0.05
  clip_norm: 10
