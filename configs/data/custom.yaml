# @package _global_
# In your own data, an image without objects is a lesson and a crowd is not background.
data:
  keep_empty: true
  crowds: ignore
