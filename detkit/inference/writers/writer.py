"""`PredictionWriter`: writes a job's results in the background, and in order."""

import collections
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from detkit.errors import InputError, first_line
from detkit.images.decoding import DamagedImage
from detkit.inference.loading import LoadedModel
from detkit.inference.sources import Frame, Source
from detkit.inference.streaming import Outcome
from detkit.inference.writers import tables
from detkit.inference.writers.frame_files import Encoded, FrameFiles
from detkit.inference.writers.journal import Journal
from detkit.inference.writers.label_sets import YOLO_FILE
from detkit.inference.writers.names import COCO_FILE, COUNTS_FILE, CSV_FILE, DESCRIPTION, Names
from detkit.inference.writers.sequence_files import SequenceFiles
from detkit.utils.files import write_csv, write_json_stream, write_text
from detkit.utils.outputs import OutputFolder
from detkit.utils.threads import side_threads

log = logging.getLogger(__name__)

_MIN_FLUSH_SECONDS, _FLUSH_SHARE = 1, 0.01  # of the job's time, spent in case it is killed


class PredictionWriter:
    """Encodes frames in `threads`, and records them in one more, which also writes the tables.

    Args:
        sources: Those of all processes.
        writes_tables: Whether this is the process that does.
    """

    def __init__(
        self,
        output: OutputFolder,
        journal: Journal,
        model: LoadedModel,
        model_name: str,
        names: Names,
        sources: Sequence[Source],
        threads: int,
        writes_tables: bool = True,
    ) -> None:
        self._output, self._journal, self._model = output, journal, model
        self._names, self._sources, self._threads = names, sources, threads
        self._info = {"description": DESCRIPTION + model_name}
        self._files = FrameFiles(output, model, names)
        self._encoders, self._recorder = side_threads(threads), side_threads(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._sequence: SequenceFiles | None = None
        self._spoilt: Source | None = None  # the latest that has a skipped frame
        self._due = 0.0 if writes_tables else math.inf

    def check(self, sources: Sequence[Source]) -> None:
        """Raise unless the tables and the files of `sources` can be written."""
        tables = {"coco": [COCO_FILE], "csv": [CSV_FILE, COUNTS_FILE], "yolo": [YOLO_FILE]}
        tables["coco_polygons"] = [self._files.label_sets.coco_file]
        names = [
            name for own in self._model.settings.predict.formats for name in tables.get(own, [])
        ]
        self._output.check(names + [name for own in sources for name in self._files.targets(own)])

    def add(self, outcome: Outcome) -> None:
        """Start to write a frame's results. It waits only if too many are under way."""
        encoded = self._encoders.submit(self._encode, outcome)
        self._pending.append(self._recorder.submit(self._record, outcome.frame, encoded))
        while len(self._pending) > self._threads + 1:
            self._pending[0].result()
            self._pending.popleft()

    def close(self) -> None:
        """Finish the frames that are under way, and the files of an unfinished sequence."""
        self._recorder.shutdown()
        self._encoders.shutdown()
        self._journal.close()
        self._end_sequence()
        while self._pending:
            self._pending.popleft().result()

    def _encode(self, outcome: Outcome) -> Encoded | Exception:
        try:
            return outcome.error or self._files.write(outcome)
        except (DamagedImage, MemoryError) as error:
            return error

    def _record(self, frame: Frame, future: Future[Encoded | Exception]) -> None:
        source, name = frame.source, self._names.name(frame.source.path)
        if self._sequence and self._sequence.source is not source:
            self._end_sequence()
        was_spoilt, self._spoilt = self._spoilt is source, source  # until this frame is recorded
        if isinstance(encoded := future.result(), Exception):
            self._skip(frame, encoded)
            return
        if source.kind != "image":
            stem = self._names.stem(source.path)
            self._sequence = self._sequence or SequenceFiles(
                self._output, self._model, source, stem
            )
            self._sequence.add(frame.position, encoded)
        if encoded.entry:
            self._journal.append(name, frame.position, encoded.entry)
        self._spoilt = source if was_spoilt else None
        if frame.is_last and not was_spoilt:
            self._end_sequence()
            self._journal.append(name, None)
        if time.monotonic() > self._due:
            start = time.monotonic()
            self.write_tables()
            now = time.monotonic()
            self._due = now + max(_MIN_FLUSH_SECONDS, (now - start) / _FLUSH_SHARE)

    def _skip(self, frame: Frame, error: Exception) -> None:
        if len(self._sources) == 1 and frame.is_last and frame.position == 0:
            raise error  # it is all that there is
        text = str(error) if isinstance(error, InputError) else f"{first_line(error)}."
        log.warning(
            "%s It is skipped.", text if str(frame.path) in text else f"{frame.path}: {text}"
        )
        self._model.runner.notices.add("Images that were skipped", example=frame.path.name)

    def _end_sequence(self) -> None:
        sequence, self._sequence = self._sequence, None
        if sequence:
            sequence.close()

    def write_tables(self) -> tuple[int, int]:
        """Write the files that hold all images so far. Return how many those are, and are not."""
        journal, (_, settings, classes, _) = self._journal.snapshot(), self._model
        frames, ended = journal.progress()
        lengths = ((self._names.name(own.path), own.length) for own in self._sources)
        missing = sum(
            max(0, length - frames[name]) for name, length in lengths if name not in ended
        )
        formats = settings.predict.formats if frames else []
        info: dict[str, Any] = self._info | {"image_folder": str(self._names.root.resolve())}
        info |= {"images_left_out": missing} if missing else {}
        if "coco" in formats:
            head = settings.model.keypoint_head
            edges = [[a + 1, b + 1] for a, b in head.edge_indices]
            skeleton = {"keypoints": head.points, "skeleton": edges} if head.enabled else {}
            categories = [category._asdict() | skeleton for category in classes]
            self._write_coco(COCO_FILE, info, tables.coco_lists(journal), categories)
        if "csv" in formats:
            with self._output.replacing(CSV_FILE) as path:
                write_csv(path, tables.object_rows(journal))
            with self._output.replacing(COUNTS_FILE) as path:
                write_csv(path, tables.count_rows(journal, classes))
        sets = self._files.label_sets
        if "coco_polygons" in formats:
            if settings.predict.copy_images:
                del info["image_folder"]
            lists = tables.coco_lists(journal, "polygons")
            self._write_coco(sets.coco_file, info, lists, sets.categories())
        if "yolo" in formats:
            with self._output.replacing(YOLO_FILE) as path:
                write_text(path, sets.yolo_description())
        return frames.total(), missing

    def _write_coco(self, name: str, info: Any, lists: dict[str, Any], categories: Any) -> None:
        with self._output.replacing(name) as path:
            write_json_stream(
                path, {"info": info, "licenses": [], **lists, "categories": categories}
            )
