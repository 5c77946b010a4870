# The long COCO recipe for Faster R-CNN: boxes only.
defaults:
  - mask_rcnn_r50_fpn_3x
  - _self_

model:
  mask_head: {enabled: false}
