"""Gives objects ids that last from frame to frame, by OC-SORT (Cao et al., 2023)."""

import dataclasses

import torch

from detkit.config.schema import PredictSettings
from detkit.inference.results import Prediction
from detkit.utils.extras import import_extra

# Boxes are widened all round, so that a small or fast object still overlaps its last one.
_BUFFER, _MIN_BUFFER_PIXELS = 0.5, 12
_MIN_IOU = 0.1  # of the buffered boxes


class Tracker:
    """Tracks one sequence. Ids count from 1, and ignore the class, which may flicker."""

    def __init__(self, settings: PredictSettings) -> None:
        library = import_extra("trackforge", "video", "predict.track")
        self._tracker = library.OCSORT(settings.track_patience, min_hits=1, iou_threshold=_MIN_IOU)

    def __call__(self, found: Prediction) -> Prediction:
        """Return the next frame's detections with their `tracks`."""
        sides = found.boxes[:, 2:] - found.boxes[:, :2]
        buffer = (_BUFFER * sides).clamp(min=_MIN_BUFFER_PIXELS)
        buffered = torch.cat([found.boxes[:, :2] - buffer, sides + 2 * buffer], 1)  # x, y, w, h
        matches = self._tracker.update([(box, 1.0, 0) for box in buffered.tolist()])
        ids = {row: id for id, *_, row in matches}
        tracks = torch.tensor([ids[row] for row in range(len(found))], dtype=torch.int64)
        return dataclasses.replace(found, tracks=tracks)
