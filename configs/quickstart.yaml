# A first run of three minutes on drawn shapes, with no download.
defaults:
  - finetune_lite
  - _self_
  - override augment: flip
  - override optim: adamw

data:
  generate_shapes: true
model:
  backbone:
    name: resnet10t
    pretrained: false
  box_head: {samples: 64}
  mask_head: {convs: 2, channels: 32}
auto:
  prefer: speed
  short_sides: [128, 256]
  proposals: 100
  cascade: false
optim:
  lr: 1.5e-3
  lr_batch_size: 4
train:
  batch_size: 4
  max_minutes: 3
  epochs: 10
