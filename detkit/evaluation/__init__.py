"""COCO metrics, and the analysis of what a model gets wrong."""
