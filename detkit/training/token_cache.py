"""Computes the frozen foundation model's tokens once for each training image.

On a CPU the model would take most of a step. Its tokens are zoomed, cropped and flipped with the
image instead. A step is the same whether its tokens were cached or not, so a resume is exact.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detkit.config.schema import Settings
from detkit.data.pipeline.loader import MicroBatch, View
from detkit.data.split import Split
from detkit.images.decoding import open_image
from detkit.images.resizing import resized_size, to_tensor
from detkit.images.windowed import load
from detkit.models.backbones.foundation import JOIN_STRIDE, WarpedTokens
from detkit.models.rcnn import RCNN
from detkit.structures import Images


def can_cache_tokens(settings: Settings, device: torch.device) -> bool:
    """Return whether the run asks for the cache, and each example is a view of one whole image."""
    augment, train = settings.augment, settings.train
    is_wanted = settings.model.foundation.enabled and train.cache_foundation
    is_view = not (augment.copy_paste or augment.extra or settings.data.crop_size)
    return is_wanted and is_view and device.type == "cpu" and not train.compile


class TokenCache:
    """Maps a micro-batch to its tokens, and keeps as many as fit into `megabytes`."""

    def __init__(self, model: RCNN, split: Split, settings: Settings, megabytes: float) -> None:
        self._model, self._split, self._preprocess = model, split, settings.preprocess
        self._free_bytes = megabytes * 2**20
        self._tokens: dict[tuple[int, bool], Tensor] = {}
        # A mirrored left hand has the tokens of a right one, so there they cannot just be moved.
        head = settings.model.keypoint_head
        swaps_points = head.enabled and head.flip_indices != sorted(head.flip_indices)
        self._has_sides = bool(settings.augment.flip_classes) or swaps_points

    def __call__(self, batch: MicroBatch) -> WarpedTokens:
        tokens, warps = zip(*map(self._warp, batch.views), strict=True)
        rows, columns = np.max([own.shape[:2] for own in tokens], axis=0).tolist()
        padded = [
            own[torch.arange(rows).clamp(max=len(own) - 1)][
                :, torch.arange(columns).clamp(max=own.shape[1] - 1)
            ]
            for own in tokens
        ]
        height, width = map(self._model.normalize.round_up, batch.images.pixels.shape[2:])
        x, y = np.meshgrid(
            *(np.arange(JOIN_STRIDE / 2, side, JOIN_STRIDE) for side in (width, height))
        )
        cells = np.stack([x, y, np.ones_like(x)], axis=2) @ np.stack(warps)[:, None]  # [B, H, W, 2]
        grid = torch.from_numpy(2 * cells / (columns, rows) - 1).float()
        return WarpedTokens(torch.stack(padded).float(), grid)

    def _warp(self, view: View) -> tuple[Tensor, np.ndarray]:
        """Return a view's tokens [h, w, C], and the matrix [3, 2] from its x, y, 1 to theirs."""
        assert view.corners is not None
        corners = np.column_stack([view.corners, np.ones(3)])
        shares = np.array([[0, 0], [1, 0], [0, 1]])
        if is_mirrored := self._has_sides and bool(np.linalg.det(corners) < 0):
            shares[:, 0] = 1 - shares[:, 0]
        key = (view.image, is_mirrored)
        if (tokens := self._tokens.get(key)) is None:
            tokens = self._compute(*key)
            if tokens.nbytes <= self._free_bytes:
                self._tokens[key], self._free_bytes = tokens, self._free_bytes - tokens.nbytes
        size = resized_size(self._split.size_of(view.image), self._preprocess)
        canvas = [self._model.normalize.round_up(side) for side in size]
        extent = np.divide(size, canvas) * tokens.shape[:2]  # of the image, in tokens
        return tokens, np.linalg.solve(corners, shares * extent[::-1])

    @torch.no_grad()
    def _compute(self, index: int, is_mirrored: bool) -> Tensor:
        frame = self._split.size_of(index)
        size = resized_size(frame, self._preprocess)
        image = load(open_image(Path(self._split.paths[index]), self._preprocess, frame, size))
        pixels = to_tensor(image.resize(size[::-1], Image.Resampling.BILINEAR))[None]
        images = Images(pixels.flip(3) if is_mirrored else pixels, torch.tensor([size]))
        foundation = self._model.backbone.foundation
        assert foundation is not None
        return foundation.tokens(self._model.normalize(images))[0].half()
