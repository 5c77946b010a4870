"""Gives objects ids that last from frame to frame, by ByteTrack (Zhang et al., 2022)."""

import dataclasses

import torch

from detkit.config.schema import PredictSettings
from detkit.inference.results import Prediction
from detkit.utils.extras import import_extra

# Of a box's side, added all round, so that a small or fast object still overlaps its last box.
_BUFFER = 0.5
_MIN_IOU = 0.1  # of the buffered boxes


class Tracker:
    """Tracks one sequence. Ids count from 1, and ignore the class, which may flicker."""

    def __init__(self, settings: PredictSettings) -> None:
        library = import_extra("trackforge", "video", "predict.track")
        self._tracker = library.BYTETRACK(0, settings.track_patience + 1, 1 - _MIN_IOU, 0)

    def __call__(self, found: Prediction) -> Prediction:
        """Return the next frame's detections with their `tracks`."""
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).clamp(min=1)
        buffered = torch.cat([found.boxes[:, :2] - _BUFFER * sides, (1 + 2 * _BUFFER) * sides], 1)
        matches = self._tracker.update([(box, 1.0, 0) for box in buffered.tolist()])
        ids = {row: id for id, *_, row in matches}
        tracks = torch.tensor([ids[row] for row in range(len(found))], dtype=torch.int64)
        return dataclasses.replace(found, tracks=tracks)
