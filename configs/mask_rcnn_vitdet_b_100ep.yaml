# ViTDet: Mask R-CNN on a plain ViT-B from MAE weights, with 100 epochs of large-scale jitter.
defaults:
  - mask_rcnn_r50_fpn_100ep_lsj
  - _self_

model:
  sync_batch_norm: false
  backbone:
    name: vit_base_patch16_224.mae
    pretrained: true
    frozen_stages: 0
    attention_window: 14
    drop_path: 0.1
  fpn: {norm: layer}
  box_head: {norm: layer}
  mask_head: {norm: layer}
optim:
  name: adamw
  lr: 1.0e-4
  weight_decay: 0.1
  warmup_steps: 250
