"""A `predict` job: its sources, shared among processes, from where an earlier attempt stopped."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from detkit.checkpoint.reading import locate
from detkit.config import schema
from detkit.errors import InputError
from detkit.inference.loading import LoadedModel
from detkit.inference.records import MAX_COLUMNS_PER_OUTPUT
from detkit.inference.results import Prediction
from detkit.inference.sources import Frame, Source, frames_of, make_sources
from detkit.inference.streaming import count_threads, predict_frames
from detkit.inference.tracking import Tracker
from detkit.inference.writers.entries import recall
from detkit.inference.writers.journal import Entry, Journal, Snapshot
from detkit.inference.writers.names import COCO_FILE, Names
from detkit.inference.writers.writer import PredictionWriter
from detkit.utils.console import Progress
from detkit.utils.distributed import ProcessGroup
from detkit.utils.outputs import OutputFolder, file_hash
from detkit.utils.signals import defer_stop_signals

log = logging.getLogger(__name__)

_FREE_ON_RESUME = ("predict.batch_size",)


class PredictionJob:
    """Predicts on `files`, which lie under `root`, with the model of the file `checkpoint`."""

    def __init__(
        self,
        output: OutputFolder,
        model: LoadedModel,
        checkpoint: str,
        root: Path,
        files: list[Path],
        group: ProcessGroup,
    ) -> None:
        self._output, self._model, self._group = output, model, group
        settings, self._threads = model.settings, count_threads(model)
        if settings.predict.track:
            Tracker(settings.predict)  # a missing library is named before any work
        self._sources = make_sources(files, settings)
        self._names = names = Names(root, self._sources)
        stamps = {names.name(source.path): source.stamp for source in self._sources}
        self._journal = Journal(output.path, _describe(model, checkpoint, root), stamps)
        self._earlier = Snapshot({}, {})
        if settings.resume:
            self._journal.check()
            self._earlier, output.keep_earlier = self._journal.snapshot(), True
        self._done = self._earlier.progress()
        self._writer = PredictionWriter(
            *(output, self._journal, model, Path(checkpoint).name),
            *(names, self._sources, self._threads, group.is_main),
        )
        self._writer.check([own for own in self._sources if not self._has_ended(own)])
        self._is_started = False

    def _has_ended(self, source: Source) -> bool:
        return self._names.name(source.path) in self._done.ended

    def run(self) -> int:
        """Predict and write, and return the number of images in the results."""
        group, count = self._group, 0
        if len(set(group.all_gather(len(self._sources)))) > 1:
            raise InputError("The processes find different files. Give all the same `input`.")
        if self._model.settings.resume:
            log.info("Resuming after %s images.", f"{self._done.frames.total():,}")
        if group.world_size > 1 or self._done.frames:
            group.on_main(self._start)
            self._output.join()
            self._is_started = True
        try:
            try:
                self._predict()
            finally:
                with defer_stop_signals():
                    self._writer.close()
            group.all_gather(None)  # until all have finished
        finally:
            with defer_stop_signals():
                count = self._finish() if group.is_main and self._is_started else 0
            self._model.runner.notices.report()
        return group.all_gather(count)[0]

    def _start(self) -> None:
        """Take over the output folder."""
        self._output.claim()
        if not self._done.frames:
            self._journal.clear()
        self._is_started = True

    def _predict(self) -> None:
        share = self._sources[self._group.rank :: self._group.world_size]
        share = [source for source in share if not self._has_ended(source)]
        frames = (frame for source in share for frame in frames_of(source))
        total, is_first = sum(source.length for source in share), True
        count = 0

        def show(part: float = 0) -> None:
            most = max(total, math.ceil(count + part))
            progress.update((count + part) / most, f"{count} of {most}")

        outcomes = predict_frames(self._model, frames, self._threads, False, self._recaller(), show)
        with Progress("Predicting") as progress:
            for outcome in outcomes:
                if outcome.found is not None and is_first:
                    is_first = False
                    _mention_wide_outputs(outcome.found)
                    if not self._is_started:
                        self._start()
                self._writer.add(outcome)
                count += 1
                show()

    def _recaller(self) -> Callable[[Frame], Prediction | None]:
        """Return a function that gives, for frames in order, what an earlier attempt found."""
        source: Source | None = None
        entries: Iterator[tuple[float, Entry]] = iter(())
        position, entry = math.inf, Entry()

        def recall_frame(frame: Frame) -> Prediction | None:
            nonlocal source, entries, position, entry
            if frame.source is not source:
                source, name, position = frame.source, self._names.name(frame.source.path), -1
                entries = self._earlier.entries(name) if self._done.frames[name] else iter(())
            while position < frame.position:
                position, entry = next(entries, (math.inf, {}))
            return recall(entry, self._model.classes) if position == frame.position else None

        return recall_frame

    def _finish(self) -> int:
        """Write the tables, say what was found, and return the number of images."""
        done, missing = self._writer.write_tables()
        objects = sum(len(entry["labels"]) for _, entry in self._journal.snapshot().entries())
        if done:
            share = f"{done:,} of {done + missing:,}" if missing else f"{done:,}"
            log.info(
                "Found %s objects in %s images. See %s.", f"{objects:,}", share, self._output.path
            )
        if done and missing:
            log.info("The same command with resume=true tries the others.")
        return done


def _describe(model: LoadedModel, checkpoint: str, root: Path) -> dict[str, Any]:
    """Return all that a job's results depend on, besides its images."""
    keys = schema.select(schema.flatten(model.settings), ["predict", "preprocess", "model"])
    return {
        "input": str(root.resolve()),
        "checkpoint": f"a file with the hash {file_hash(locate(checkpoint))[:16]}",
        "class_names": [category.name for category in model.classes],
        **{key: value for key, value in keys.items() if key not in _FREE_ON_RESUME},
    }


def _mention_wide_outputs(found: Prediction) -> None:
    for output, value in found.extras.items():
        if (count := math.prod(value.shape[1:])) > MAX_COLUMNS_PER_OUTPUT:
            log.info("%s has %d values an object, so only %s holds it.", output, count, COCO_FILE)
