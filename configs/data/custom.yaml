# @package _global_
# Images without objects serve as negatives, and crowd regions are ignored, not background.
data:
  keep_empty: true
  crowds: ignore
