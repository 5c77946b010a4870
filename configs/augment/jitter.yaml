# @package _global_
# Mild scale and colour jitter: it suits any subject, and limits overfitting on a few dozen images.
augment:
  scales: [1.0]
  zoom: [0.8, 1.25]
  horizontal_flip: 0.5
  color: 0.15
