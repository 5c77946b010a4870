# @package _global_
# A narrow FPN and heads, for training on a CPU.
model:
  fpn: {channels: 64}
  box_head: {fc_width: 256, samples: 128, positive_fraction: 0.25}
  mask_head: {convs: 3, channels: 64}
  keypoint_head: {convs: 4, channels: 64}
