# @package _global_
optim:
  name: adamw
  lr: 2.0e-4
  lr_batch_size: 16
  weight_decay: 0.05
  clip_norm: 10
