"""Ranks images by what their labels would teach: uncertain ones first, and unlike each other.

It needs only scores and pixels, so it works for an exported model too.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from detkit.images.bands import as_rgb
from detkit.images.windowed import AnyImage
from detkit.structures import Instances

RANKED, _CANDIDATES = 200, 2000  # the candidates are the most uncertain images
_LEAST_DOUBT = 1e-3  # so that images without a detection are still chosen by their looks


class Lesson(NamedTuple):
    """What the ranking needs of one image, in plain types."""

    doubts: list[tuple[int, float]]  # by label: about how many detections score 0.5
    look: str  # a thumbnail of 4 x 4 RGB pixels, in hex


def sum_doubts(objects: Instances) -> list[tuple[int, float]]:
    """Return each label's doubt. Give it the weak detections too."""
    scores = objects.scores.double().numpy()
    sums = np.bincount(objects.labels.numpy(), 4 * scores * (1 - scores))
    return [(label, round(float(sums[label]), 2)) for label in np.flatnonzero(sums).tolist()]


def describe_look(image: AnyImage) -> str:
    """Return `Lesson.look`. A raster on disk is read in blocks that the first step keeps small."""
    small = as_rgb(image.resize((128, 128), Image.Resampling.BOX))
    return small.resize((4, 4), Image.Resampling.BOX).tobytes().hex()


def rank_lessons(lessons: Iterable[tuple[int, Lesson]]) -> dict[int, int]:
    """Return the rank, from 1, of the best `RANKED` of the numbered `lessons`, by their number."""
    candidates = heapq.nlargest(_CANDIDATES, lessons, lambda own: sum(d for _, d in own[1].doubts))
    if not candidates:
        return {}
    labels = {label for _, lesson in candidates for label, _ in lesson.doubts}
    columns = {label: column for column, label in enumerate(sorted(labels))}
    doubts = np.zeros((len(candidates), max(1, len(columns))), np.float32)
    for row, (_, lesson) in enumerate(candidates):
        for label, doubt in lesson.doubts:
            doubts[row, columns[label]] = doubt
    looks = np.array([list(bytes.fromhex(lesson.look)) for _, lesson in candidates], np.float32)
    return {candidates[row][0]: rank for rank, row in enumerate(_choose(doubts, looks), 1)}


def _choose(doubts: np.ndarray, looks: np.ndarray) -> Iterator[int]:
    """Yield rows of `doubts` [N, K] and `looks` [N, 48], each time the one that adds the most.

    A class's doubt counts for less once chosen images have some, and an image for less the more
    it looks like a chosen one.
    """
    typical = np.sqrt(2 * looks.var(0).sum()) or 1  # the distance between two images
    covered, novelty = np.zeros_like(doubts[0]), np.ones(len(doubts))
    for _ in range(min(RANKED, len(doubts))):
        gains = (np.sqrt(covered + doubts + _LEAST_DOUBT) - np.sqrt(covered)).sum(1)
        yield (best := int(np.where(novelty < 0, -1, gains * novelty).argmax()))
        covered += doubts[best]
        novelty = np.minimum(novelty, np.linalg.norm(looks - looks[best], axis=1) / typical)
        novelty[best] = -1
