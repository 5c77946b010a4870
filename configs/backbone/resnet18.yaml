# @package _global_
model:
  backbone:
    name: resnet18.a1_in1k
