"""Converters for torchvision's and detectron2's checkpoints."""
