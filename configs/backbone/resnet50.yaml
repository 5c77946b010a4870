# @package _global_
model:
  backbone:
    name: resnet50.a1_in1k
