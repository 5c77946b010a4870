# @package _global_
# The long side is resized to between 0.1 and 2 times 1024, and a square of 1024 is cropped.
augment:
  scales: [1.0]
  zoom: [0.1, 2.0]
  horizontal_flip: 0.5
  color: 0
preprocess:
  short_side: 1024
  max_long_side: 1024
data:
  crop_size: 1024
