# Mask R-CNN from random weights: 100 epochs of large-scale jitter at batch 64, with SyncBN.
defaults:
  - model: standard
  - backbone: resnet50
  - data: coco
  - augment: large_scale_jitter
  - optim: sgd
  - _self_

model:
  sync_batch_norm: true
  backbone: {pretrained: false}
  fpn: {norm: batch}
  anchors:
    sizes: [[32], [64], [128], [256], [512]]
    aspect_ratios: [0.5, 1, 2]
  rpn: {convs: 2, train_proposals: 1000, test_proposals: 1000}
  box_head: {convs: 4, fc_layers: 1, norm: batch}
  mask_head: {norm: batch}
  detections: {limit: 100}
optim:
  lr: 0.1
  lr_batch_size: 64
  weight_decay: 4.0e-5
  schedule: step
  # After 163,889 and 177,546 steps.
  drops: [0.888889, 0.962961]
  warmup_steps: 500
train:
  batch_size: 64
  epochs: null
  max_steps: 184375
