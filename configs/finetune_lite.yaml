# Your own data on a CPU or a laptop: ResNet-18 with narrow heads.
# docs/fine-tuning.md gives the reasons for these values.
defaults:
  - model: slim
  - backbone: resnet18
  - data: custom
  - augment: jitter
  - optim: muon
  - _self_

model:
  rpn: {train_candidates: 300, test_candidates: 300}
  mask_head: {samples: 8, points: 4096}
auto:
  prefer: accuracy
  short_sides: [256, 512]
  object_side: 12
  proposals: 300
  cascade: true
  steps: [1000, 10000]
optim:
  schedule: cosine
  warmup_steps: 50
train:
  batch_size: 2
  validation_loss_images: 8
