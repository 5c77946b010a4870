# @package _global_
augment:
  scales: [1.0]
  zoom: [1.0, 1.0]
  horizontal_flip: 0.5
  color: 0
