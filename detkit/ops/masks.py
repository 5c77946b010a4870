"""Box-relative masks: resampling, pasting into the image and COCO run-length encoding (RLE)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor


def linear_weights(positions: Tensor, size: int) -> Tensor:
    """Return interpolation weights [..., P, size] at `positions` [..., P]; pixel i is at i."""
    pixels = torch.arange(size, device=positions.device, dtype=positions.dtype)
    return (1 - (positions[..., None] - pixels).abs()).clamp(min=0)


def reframe_masks(
    masks: Tensor, frames: Tensor, boxes: Tensor, size: int | tuple[int, int]
) -> Tensor:
    """Resample `masks` [R, h, w], which span `frames` [R, 4], to [R, *size] over `boxes`."""
    height, width = (size, size) if isinstance(size, int) else size
    across = down = _reframing_weights(frames, boxes, width, masks.shape[2])
    if (height, masks.shape[1]) != (width, masks.shape[2]):
        down = _reframing_weights(frames, boxes, height, masks.shape[1])
    with torch.autocast(boxes.device.type, enabled=False):
        return down[:, 1] @ masks.to(boxes.dtype) @ across[:, 0].transpose(1, 2)


def _reframing_weights(frames: Tensor, boxes: Tensor, size: int, side: int) -> Tensor:
    """Return the weights [R, 2, size, side], along x and y, from `frames`' cells to `boxes`'."""
    steps = (torch.arange(size, device=boxes.device, dtype=boxes.dtype) + 0.5) / size
    centres = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[:, :, None] * steps  # [R, 2, size]
    extent = (frames[:, 2:] - frames[:, :2]).clamp(min=1e-6)
    relative = (centres - frames[:, :2, None]) / extent[:, :, None]
    weights = linear_weights((relative * side - 0.5).clamp(0, side - 1), side)
    return weights * ((relative >= 0) & (relative <= 1))[..., None]


class MaskRuns(NamedTuple):
    """The foreground runs of a binary mask. As in COCO's RLE, pixel x, y is at x * height + y."""

    starts: np.ndarray  # int64 [R], ascending
    ends: np.ndarray  # int64 [R], exclusive

    @property
    def area(self) -> int:
        return int((self.ends - self.starts).sum())

    @classmethod
    def union(cls, parts: Sequence["MaskRuns"]) -> "MaskRuns":
        """Return the union of `parts`, in which no two runs overlap or touch."""
        starts, ends = (np.sort(np.concatenate(side)) for side in zip(*parts, strict=True))
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        return cls(np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:]))

    @classmethod
    def from_rle(cls, rle: dict[str, Any]) -> "MaskRuns":
        """Undo `to_rle`."""
        changes = decode_rle(rle["counts"]).cumsum()
        return cls(changes[:-1:2], changes[1::2])

    def bounds(self, height: int) -> tuple[int, int, int, int]:
        """Return the mask's x1, y1, x2, y2 in an image of this height; zeros if it is empty."""
        if len(self.starts) == 0:
            return 0, 0, 0, 0
        (x1, y1), (x2, y2) = np.divmod(self.starts, height), np.divmod(self.ends - 1, height)
        top, bottom = (0, height) if (x2 > x1).any() else (int(y1.min()), int(y2.max()) + 1)
        return int(x1[0]), top, int(x2[-1]) + 1, bottom

    def crop(self, height: int, box: Sequence[int] | None = None) -> "MaskPatch":
        """Return the pixels in `box`, by default the `bounds`, of an image of this height."""
        x1, y1, x2, y2 = box or self.bounds(height)
        rows = slice(
            self.ends.searchsorted(x1 * height, "right"), self.starts.searchsorted(x2 * height)
        )
        x, y = np.divmod(np.stack([self.starts[rows], self.ends[rows]], 1).ravel(), height)
        count = (x2 - x1) * (y2 - y1)
        changes = ((x - x1) * (y2 - y1) + (y - y1).clip(0, y2 - y1)).clip(0, count)
        lengths = np.diff(changes, prepend=0, append=count)
        pixels = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
        return MaskPatch(pixels.reshape(x2 - x1, y2 - y1).T, y1, x1)

    def to_rle(self, height: int, width: int) -> dict[str, Any]:
        """Return the mask as COCO's compressed RLE."""
        changes = np.stack(self, axis=1).ravel()
        changes = changes[changes < height * width]
        return encode_rle(np.diff(changes, prepend=0, append=height * width), height, width)


class MaskPatch(NamedTuple):
    """A crop of an image-sized binary mask, which is False outside the crop."""

    pixels: np.ndarray  # bool [h, w]
    top: int
    left: int

    def to_full(self, height: int, width: int) -> np.ndarray:
        """Return the whole mask, bool [height, width]."""
        full = np.zeros((height, width), dtype=bool)
        rows, columns = self.pixels.shape
        full[self.top : self.top + rows, self.left : self.left + columns] = self.pixels
        return full

    def to_runs(self, height: int) -> MaskRuns:
        """Return the mask's runs in an image of this height."""
        # A zero above and below each column closes its last run.
        padded = np.pad(self.pixels.T, ((0, 0), (1, 1)))
        column, row = np.nonzero(padded[:, 1:] != padded[:, :-1])
        changes = (column + self.left) * height + row + self.top
        return MaskRuns.union([MaskRuns(changes[0::2], changes[1::2])])

    def to_rle(self, height: int, width: int) -> dict[str, Any]:
        """Return the mask as COCO's compressed RLE, without allocating an image-sized array."""
        return self.to_runs(height).to_rle(height, width)

    @classmethod
    def union(cls, patches: Sequence["MaskPatch"]) -> "MaskPatch":
        """Return the smallest patch that holds all of `patches`."""
        corners = np.array([(patch.top, patch.left) for patch in patches])
        origin, ends = corners.min(0), corners + [patch.pixels.shape for patch in patches]
        pixels = np.zeros(ends.max(0) - origin, bool)
        for patch, low, high in zip(patches, corners - origin, ends - origin, strict=True):
            pixels[low[0] : high[0], low[1] : high[1]] |= patch.pixels
        return cls(pixels, *origin.tolist())


def encode_rle(runs: np.ndarray, height: int, width: int) -> dict[str, Any]:
    """Encode alternating background and foreground run lengths as a COCO `segmentation`."""
    size = [height, width]
    counts = coco_mask.frPyObjects({"size": size, "counts": runs.tolist()}, height, width)["counts"]
    return {"size": size, "counts": counts.decode("ascii")}


def paste_mask(mask: Tensor, box: Tensor, height: int, width: int) -> MaskPatch:
    """Paste the probabilities `mask` [h, w] of `box` into an image, and threshold them at 0.5.

    The mask is sampled bilinearly at the image's pixel centres.
    """
    x1, y1, x2, y2 = box.tolist()

    def axis(low: float, high: float, size: int, side: int) -> tuple[int, Tensor]:
        first = min(max(math.floor(low), 0), size)
        centres = torch.arange(first, max(min(math.ceil(high), size), first)) + 0.5
        return first, linear_weights((centres - low) / max(high - low, 1e-6) * side - 0.5, side)

    top, down = axis(y1, y2, height, mask.shape[0])
    left, across = axis(x1, x2, width, mask.shape[1])
    return MaskPatch((down @ mask.float() @ across.T >= 0.5).numpy(), top, left)


def whole_pixel_frames(boxes: Tensor, side: int) -> Tensor:
    """Return the regions [N, 4] that masks span under `model.mask_head.paste=whole_pixels`.

    That rule pads a `side` x `side` mask by one cell, truncates the enlarged box to integers, and
    includes its last row and column. `paste_mask` over these frames gives the same pixels.
    """
    centre, half = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    half = half * ((side + 2) / side)
    low, high = (centre - half).trunc(), (centre + half).trunc() + 1
    border = (high - low) / (side + 2)
    return torch.cat([low + border, high - border], dim=1)


def decode_rle(counts: str) -> np.ndarray:
    """Decode COCO's compressed RLE `counts` to run lengths. Raises ValueError if it is invalid.

    Each character holds five bits of a signed number, lowest first, and a continuation flag. From
    the fourth on, a number is the difference from the run two before it.
    """
    codes = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - 48
    if len(codes) == 0 or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its counts are damaged")
    last = np.flatnonzero(codes < 32)
    first = np.concatenate([[0], last[:-1] + 1])
    lengths = last - first + 1
    if lengths.max() > 7:
        raise ValueError("its counts are damaged")
    position = np.arange(len(codes)) - np.repeat(first, lengths)
    runs = np.add.reduceat((codes & 31) << 5 * position, first)
    runs -= (codes[last] >> 4) << 5 * lengths
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs
