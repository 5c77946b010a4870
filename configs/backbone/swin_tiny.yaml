# @package _global_
model:
  backbone:
    name: swin_tiny_patch4_window7_224.ms_in1k
