"""Keypoints for the generated shapes: the corners that reach furthest up, left and right."""

import json

import numpy as np

NAMES = ["top", "left_end", "right_end"]
WITH_KEYPOINTS = {
    "model.keypoint_head.enabled": True,
    "model.keypoint_head.convs": 2,
    "model.keypoint_head.channels": 16,
    "model.mask_head.enabled": False,
}


def add_keypoints(root):
    """Writes a second file for each split, as COCO has."""
    for split in ("train", "val"):
        content = json.loads((root / f"{split}.json").read_text())
        for category in content["categories"]:
            category |= {"keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
        for entry in content["annotations"]:
            ring = np.reshape(entry["segmentation"], (-1, 2))
            ends = ring[[ring[:, 1].argmin(), ring[:, 0].argmin(), ring[:, 0].argmax()]]
            ends += 0.15 * (ring.mean(0) - ends)  # clear of the box's edge
            points = np.column_stack([ends - 0.5, [2, 2, 2]]).round(2)
            entry |= {"keypoints": points.ravel().tolist(), "num_keypoints": 3}
        (root / f"shape_keypoints_{split}.json").write_text(json.dumps(content))
    return root
