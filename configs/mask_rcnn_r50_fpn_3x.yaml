# The long COCO recipe for Mask R-CNN: 270,000 steps of AdamW at batch 16.
defaults:
  - mask_rcnn_r50_fpn_1x
  - _self_

model:
  # These ImageNet weights are the stronger start, but need AdamW.
  backbone: {name: resnet50.a1_in1k}
optim:
  name: adamw
  lr: 2.0e-4
  weight_decay: 0.05
  # After 210,000 and 250,000 steps.
  drops: [0.777777, 0.925925]
train:
  max_steps: 270000
