# The standard COCO recipe for Mask R-CNN: 90,000 steps of SGD at batch 16.
defaults:
  - model: standard
  - backbone: resnet50
  - data: coco
  - augment: multiscale
  - optim: sgd
  - _self_

model:
  # The original ImageNet weights: SGD at this learning rate does not suit the newer ones.
  backbone: {name: resnet50.tv_in1k}
  anchors:
    sizes: [[32], [64], [128], [256], [512]]
    aspect_ratios: [0.5, 1, 2]
  rpn: {train_proposals: 1000, test_proposals: 1000}
  detections: {limit: 100}
preprocess:
  short_side: 800
  max_long_side: 1333
optim:
  schedule: step
  warmup_steps: 1000
train:
  batch_size: 16
  epochs: null
  max_steps: 90000
