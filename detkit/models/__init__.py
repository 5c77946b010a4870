"""Faster R-CNN and Mask R-CNN, one part of the papers to a file. `builder` puts them together."""
