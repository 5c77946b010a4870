"""Runs a model over a stream of images: tiled, resized ahead in threads, and in batches."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from detkit.errors import InputError
from detkit.images.windowed import AnyImage, crop
from detkit.inference.loading import LoadedModel
from detkit.inference.runners import (
    ModelRunner,
    Resized,
    join_batches,
    resize_images,
    with_views,
)
from detkit.inference.tiling import TileResults, tile_boxes, translate
from detkit.structures import Images, Instances, Size
from detkit.utils.threads import map_ahead

T = TypeVar("T")

GPU_BATCH_PIXELS, MAX_BATCH_SIZE = 9_000_000, 16
# What can go wrong with one image. Torch is out of memory by a `RuntimeError`.
IMAGE_ERRORS = (InputError, MemoryError, RuntimeError)


def batches_of_equal_canvas(
    canvases: Mapping[int, Size], pixels: int, batch_size: int | str = "auto"
) -> list[list[int]]:
    """Group image indices into batches of one padded size: of `batch_size`, or up to `pixels`.

    Any further padding would make an image's result depend on its batch.
    """
    groups = collections.defaultdict(list)
    for index, canvas in canvases.items():
        groups[canvas].append(index)
    batches = []
    for (height, width), indices in groups.items():
        size = min(max(1, pixels // (height * width)), MAX_BATCH_SIZE)
        size = batch_size if isinstance(batch_size, int) else size
        batches += [indices[first : first + size] for first in range(0, len(indices), size)]
    return sorted(batches)


def detect_in_halves(runner: ModelRunner, batch: Resized) -> list[Instances]:
    """Return each image's detections. A batch that runs out of GPU memory is retried in halves."""
    try:
        return runner.detect_batch(batch)
    except torch.OutOfMemoryError:
        if len(batch.original_sizes) == 1:
            raise
    # Outside the handler, whose traceback holds on to the failed pass's tensors.
    halves = zip(*(field.chunk(2) for field in (*batch.images, batch.original_sizes)), strict=True)
    middle = (len(batch.infos) + 1) // 2
    infos = batch.infos[:middle], batch.infos[middle:]
    return [
        objects
        for (pixels, sizes, original_sizes), own in zip(halves, infos, strict=True)
        for objects in detect_in_halves(runner, Resized(Images(pixels, sizes), original_sizes, own))
    ]


class _Piece(NamedTuple):
    """An image, or one of its tiles, on its way through the model."""

    tag: Any
    tiles: Tensor | None  # [T, 4]: all those of its image
    number: int
    content: Any  # the image, then the model's input, then `Instances`; or an error, or None


class BatchDetector:
    """Detects objects in images as `full_runner` does, but many at a time.

    In a tiled image, objects that score no more than `predict.score_threshold` may be left out.

    Args:
        threads: How many pieces are cropped and resized ahead of the model.
        is_live: The images arrive as time goes, so by default none waits for a batch to fill.
        on_tile: Is told which share of an image's tiles is done.
    """

    def __init__(
        self,
        model: LoadedModel,
        threads: int,
        is_live: bool = False,
        on_tile: Callable[[float], None] = lambda share: None,
    ) -> None:
        self._settings, self._threads, self._on_tile = model.settings, threads, on_tile
        self._detect = with_views(model.runner, model.settings, model.classes)
        self._runner = self._detect if isinstance(self._detect, ModelRunner) else None
        size = model.settings.predict.batch_size
        if size == "auto":
            is_gpu = self._runner and self._runner.device.type == "cuda"
            size = MAX_BATCH_SIZE if is_gpu and not is_live else 1
        self._window = int(size) if self._runner else 1

    def __call__(
        self, images: Iterable[tuple[T, AnyImage | Exception | None]]
    ) -> Iterator[tuple[T, Instances | Exception | None]]:
        """Yield each tag with its image's detections, or with the error that cost them, in order.

        An error or None in place of an image is passed on.
        """
        pieces = itertools.chain.from_iterable(itertools.starmap(self._split, images))
        ready = map_ahead(self._prepare, pieces, self._threads)
        results, error = TileResults(), None
        while window := list(itertools.islice(ready, self._window)):
            for (tag, tiles, number, _), found in zip(window, self._run(window), strict=True):
                if tiles is not None and isinstance(found, Instances):
                    # Fragments are merged by their boxes.
                    found = translate(found._replace(mask_frames=None), *tiles[number, :2].tolist())
                if tiles is None or len(tiles) == 1:
                    yield tag, found
                    continue
                self._on_tile((number + 1) / len(tiles))
                if isinstance(found, Instances):
                    results.add(found)
                else:
                    error = error or found
                if number == len(tiles) - 1:
                    found, results, error = (
                        error or self._merge(results, tiles),
                        TileResults(),
                        None,
                    )
                    yield tag, found

    def _split(self, tag: Any, image: AnyImage | Exception | None) -> Iterator[_Piece]:
        side, overlap = self._settings.predict.tile_size, self._settings.predict.tile_overlap
        if side is None or image is None or isinstance(image, Exception):
            return iter([_Piece(tag, None, 0, image)])
        tiles = tile_boxes(image.height, image.width, side, overlap)
        return (_Piece(tag, tiles, number, image) for number in range(len(tiles)))

    def _prepare(self, piece: _Piece) -> _Piece:
        if (image := piece.content) is None or isinstance(image, Exception):
            return piece
        try:
            if piece.tiles is not None and len(piece.tiles) > 1:
                image = crop(image, tuple(piece.tiles[piece.number].tolist()))
            if self._runner:
                image = resize_images([image], self._settings.preprocess)
        except IMAGE_ERRORS as error:
            image = error
        return piece._replace(content=image)

    def _run(self, window: Sequence[_Piece]) -> list[Any]:
        """Return each piece's detections, or its error."""
        outcomes = [piece.content for piece in window]
        waiting = [n for n, own in enumerate(outcomes) if not isinstance(own, Exception | None)]
        batches = [[number] for number in waiting]
        if self._runner:
            canvases = {
                n: self._runner.canvas(*outcomes[n].original_sizes.tolist()) for n in waiting
            }
            size = self._settings.predict.batch_size
            batches = batches_of_equal_canvas(canvases, GPU_BATCH_PIXELS, size)
        for batch in batches:
            for number, found in zip(batch, self._try([outcomes[n] for n in batch]), strict=True):
                outcomes[number] = found
        return outcomes

    def _try(self, inputs: list[Any]) -> Sequence[Instances | Exception]:
        """Detect in one batch. If that fails, each input is tried alone, for its own error."""
        try:
            if self._runner:
                return detect_in_halves(self._runner, join_batches(inputs))
            return [self._detect(*inputs)]
        except IMAGE_ERRORS as error:
            if len(inputs) == 1:
                return [error]
        return [found for own in inputs for found in self._try([own])]

    def _merge(self, results: TileResults, tiles: Tensor) -> Instances:
        nms, threshold = self._settings.model.detections, self._settings.predict.score_threshold
        return results.merge(tiles.float(), nms.nms_iou, nms.class_agnostic_nms, threshold)
