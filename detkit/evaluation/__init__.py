"""Evaluation: COCO metrics and error analysis."""
