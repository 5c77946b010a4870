# @package _global_
# Mild enough for any subject, and it keeps a set of a few dozen images from being learnt by heart.
augment:
  scales: [1.0]
  zoom: [0.8, 1.25]
  horizontal_flip: 0.5
  color: 0.15
