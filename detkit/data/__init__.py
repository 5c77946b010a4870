"""Data sets: finding, reading, checking, repairing, augmenting and batching."""
