# Your own data on a GPU: ResNet-50 at full width, from COCO weights.
defaults:
  - model: standard
  - backbone: resnet50
  - data: custom
  - augment: jitter
  - optim: adamw
  - _self_

weights: torchvision/mask_rcnn_r50_fpn_v2
model:
  mask_head: {samples: 64}
auto:
  prefer: accuracy
optim:
  schedule: cosine
  warmup_steps: 250
train:
  batch_size: 4
