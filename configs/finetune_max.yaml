# Your own data on a GPU, for accuracy at any cost: DINOv2 at full resolution, and a cascade.
defaults:
  - finetune
  - _self_

model:
  foundation: {stride: 14}
  cascade: {enabled: true}
  detections: {soft_nms: true}
auto:
  short_sides: [800, 1024]
  epochs: 48
  steps: [2000, 180000]
train:
  ema: 0.998
