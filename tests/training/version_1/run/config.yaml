# Every setting of this run, as detkit wrote it.
class_names: null
weights: null
seed: 0
device: cpu
data:
  root: /tmp/data/train.json
  train: {annotations: null, images: null}
  val: {annotations: null, images: null}
  test: {annotations: null, images: null}
  split: val
  val_fraction: 0.2
  generate_shapes: true
  keep_empty: true
  crowds: ignore
  crop_size: null
  repeat_threshold: 0.0
  workers: auto
  cache_megabytes: 1024
train:
  batch_size: 2
  accumulate: 1
  epochs: null
  max_steps: 8
  max_minutes: null
  validations: 2
  patience: null
  validation_loss_images: 2
  ema: 0.0
  checkpoint_every_steps: 1000
  precision: auto
  compile: false
  profile: false
  hooks: []
optim:
  name: adamw
  lr: 0.003
  lr_batch_size: null
  backbone_lr_scale: 1.0
  layer_decay: 1.0
  momentum: 0.9
  weight_decay: 0.05
  clip_norm: 10.0
  schedule: cosine
  drops: [0.6666666666666666, 0.8888888888888888]
  warmup_steps: 50
augment:
  scales: [1.0]
  zoom: [1.0, 1.0]
  horizontal_flip: 0.5
  vertical_flip: 0.0
  quarter_turn: 0.0
  color: 0.0
  hue: 0.0
  copy_paste: 0.0
  extra: []
auto:
  short_sides: [128, 256]
  object_side: 12.0
  proposals: 100
  cascade: false
  epochs: 24.0
  steps: [1000, 10000]
preprocess:
  short_side: 64
  max_long_side: 107
  resize: antialiased
  white_level: null
  pixel_mean: [0.485, 0.456, 0.406]
  pixel_std: [0.229, 0.224, 0.225]
  channel_order: rgb
model:
  backbone: {name: test_efficientnet, pretrained: false, norm: batch, frozen_stages: 4,
    norm_eps: null, stride_in_1x1: false, custom: null, attention_window: null, drop_path: 0.0,
    gradient_checkpointing: false}
  fpn: {enabled: true, channels: 8, norm: none}
  anchors:
    sizes:
    - [16.0]
    - [32.0]
    - [64.0]
    - [128.0]
    - [256.0]
    aspect_ratios: [0.5, 1.0, 2.0]
    rounded: false
    spacing: stride
    order: by_size
  rpn: {convs: 1, positive_iou: 0.7, negative_iou: 0.3, samples: 64, positive_fraction: 0.5,
    box_loss_beta: 0.0, box_loss: l1, box_loss_weight: 1.0, min_size: 0.0, nms_iou: 0.7,
    train_candidates: 300, train_proposals: 100, test_candidates: 300, test_proposals: 100}
  roi_align: {aligned: true, sampling_ratio: 0}
  box_head: {pool_size: 3, convs: 0, channels: 256, norm: none, fc_layers: 2, fc_width: 8,
    foreground_iou: 0.5, samples: 32, positive_fraction: 0.25, box_loss_beta: 0.0,
    box_loss: l1, box_loss_weight: 1.0, class_agnostic: false}
  cascade:
    enabled: true
    ious: [0.5, 0.6, 0.7]
  mask_head: {enabled: true, pool_size: 14, convs: 1, channels: 8, norm: none, paste: exact,
    class_agnostic: false}
  keypoint_head: {enabled: false, pool_size: 14, convs: 4, channels: 64, norm: none,
    names: null, by_class: null, edges: null, flip_pairs: null, sigmas: null}
  detections: {score_threshold: 0.05, nms_iou: 0.5, min_size: 0.0, limit: 100}
  sync_batch_norm: false
predict: {score_threshold: 0.5, pictures: true, tile_size: null, tile_overlap: 0.25}
format: onnx
export: {input_size: null}
