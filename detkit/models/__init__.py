"""Faster R-CNN and Mask R-CNN, one component to a file. `builder` assembles them."""
