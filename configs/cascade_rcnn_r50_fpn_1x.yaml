# The standard COCO recipe for Cascade R-CNN: boxes only.
defaults:
  - cascade_mask_rcnn_r50_fpn_1x
  - _self_

model:
  mask_head: {enabled: false}
