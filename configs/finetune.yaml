# Your own data on a GPU: ResNet-50 at full width.
defaults:
  - model: standard
  - backbone: resnet50
  - data: custom
  - augment: multiscale
  - optim: adamw
  - _self_

optim:
  schedule: cosine
  warmup_steps: 250
train:
  batch_size: 4
