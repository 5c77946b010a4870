# Faster R-CNN without a pyramid: one level, and ResNet's last stage as the box head.
defaults:
  - faster_rcnn_r50_fpn_1x
  - _self_

model:
  fpn: {enabled: false}
  anchors:
    sizes: [[32, 64, 128, 256, 512]]
  rpn: {train_candidates: 12000, train_proposals: 2000, test_candidates: 6000}
  box_head: {pool_size: 14}
