# @package _global_
optim:
  name: sgd
  lr: 0.02
  lr_batch_size: 16
  weight_decay: 1.0e-4
  clip_norm: null
