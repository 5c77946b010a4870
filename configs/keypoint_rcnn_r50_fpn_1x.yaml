# The standard COCO recipe for Keypoint R-CNN: people's boxes and joints.
defaults:
  - faster_rcnn_r50_fpn_1x
  - _self_

model:
  keypoint_head: {enabled: true}
  # Few proposals lie on a person, so it takes more of them to fill the head's batch.
  rpn: {train_proposals: 1500}
  box_head: {box_loss_beta: 0.5}
