"""COCO data as people really save it: finding, reading, repairing, augmenting and batching."""
