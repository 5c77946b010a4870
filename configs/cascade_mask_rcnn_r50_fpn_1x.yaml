# The standard COCO recipe for Cascade Mask R-CNN: three box heads in a row.
defaults:
  - mask_rcnn_r50_fpn_1x
  - _self_

model:
  cascade: {enabled: true}
  rpn: {train_proposals: 2000}
