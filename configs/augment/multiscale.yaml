# @package _global_
# From a short side of 800, these are 640 to 800 in steps of 32.
augment:
  scales: [0.8, 0.84, 0.88, 0.92, 0.96, 1.0]
  zoom: [1.0, 1.0]
  horizontal_flip: 0.5
  color: 0
