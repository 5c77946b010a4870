# @package _global_
# The widths of the papers.
model:
  fpn: {channels: 256}
  box_head: {fc_width: 1024, samples: 512, positive_fraction: 0.25}
  mask_head: {convs: 4, channels: 256}
  keypoint_head: {convs: 8, channels: 512}
