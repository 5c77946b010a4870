"""The training pipeline: sampling, augmentation, padding and batching."""
