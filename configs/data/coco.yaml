# @package _global_
# As the published COCO models were trained.
data:
  keep_empty: false
  crowds: drop
