"""Encodes detections as COCO results in parallel with the model, as pasting masks is slower."""

import collections
import contextlib
import multiprocessing
import os
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from detkit.config.schema import AttributeTable
from detkit.data.pipeline.workers import WorkerDied, ignore_stop_signals
from detkit.inference.results import make_prediction, to_results
from detkit.structures import Category, Instances, MaskFragments, Size, named_outputs
from detkit.utils.threads import side_threads

Results = list[dict[str, Any]]

_WAITING_PER_WORKER = 16  # images; bounds the memory when the model outpaces the encoders


class ResultEncoder(contextlib.AbstractContextManager["ResultEncoder"]):
    """Turns detections into COCO results in `workers` processes, or in one thread if that is 0."""

    def __init__(
        self, classes: Sequence[Category], workers: int, table: AttributeTable | None = None
    ) -> None:
        self._table = table
        self._classes, self._max_waiting = classes, _WAITING_PER_WORKER * max(workers, 1)
        self._pool: Executor = (
            ProcessPoolExecutor(workers, initializer=_start_worker) if workers else side_threads(1)
        )
        self._waiting: collections.deque[Future[Results]] = collections.deque()
        self._results: Results = []

    def add(self, objects: Instances, image_id: int, size: Size) -> None:
        """Queue the detections of one image, whose height and width are `size`."""
        # As arrays, because each tensor would take a shared-memory file of its own.
        arrays = {name: value.numpy() for name, value in named_outputs(objects).items()}
        joined = {
            row: [part.numpy() for part in (own.boxes, *own.masks)]
            for row, own in objects.fragments.items()
        }
        self._waiting.append(
            self._pool.submit(_encode, arrays, joined, self._classes, self._table, image_id, size)
        )
        if len(self._waiting) > self._max_waiting:
            self._results += self._waiting.popleft().result()

    def finish(self) -> Results:
        """Wait for all queued images and return their results. Category ids count from 1."""
        while self._waiting:
            self._results += self._waiting.popleft().result()
        return self._results

    def finished(self) -> Results:
        """Return the results of the images that are done, without waiting for the others."""
        done = (job for job in self._waiting if job.done() and not job.exception())
        return self._results + [entry for job in done for entry in job.result()]

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if isinstance(error, BrokenExecutor):
            raise WorkerDied from error


def _encode(
    arrays: dict[str, np.ndarray],
    joined: dict[int, list[np.ndarray]],
    classes: Sequence[Category],
    table: AttributeTable | None,
    image_id: int,
    size: Size,
) -> Results:
    objects = Instances.from_outputs({k: torch.from_numpy(v) for k, v in arrays.items()})
    fragments = {
        row: MaskFragments([*map(torch.from_numpy, masks)], torch.from_numpy(boxes))
        for row, (boxes, *masks) in joined.items()
    }
    found = make_prediction(objects._replace(fragments=fragments), classes, size, table)
    return to_results(found, image_id, range(1, len(classes) + 1))


def _start_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(1)
    ignore_stop_signals(0)
    threading.Thread(target=exit_with_parent, daemon=True).start()  # even if the parent is killed
