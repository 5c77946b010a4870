# @package _global_
model:
  backbone:
    name: convnext_tiny.in12k_ft_in1k
