"""Turns one image's prediction into its files and its journal entry. Threads may share the work."""

from collections.abc import Iterator
from typing import NamedTuple

import tifffile
from PIL import Image

from detkit.errors import InputError, first_line
from detkit.images.calibration import Calibration, read_calibration
from detkit.images.decoding import open_values
from detkit.images.rasters import Raster
from detkit.inference.active_learning import Lesson, describe_look
from detkit.inference.drawing import draw_prediction
from detkit.inference.loading import LoadedModel
from detkit.inference.records import make_table
from detkit.inference.sources import Source
from detkit.inference.streaming import Outcome
from detkit.inference.writers.entries import make_entry
from detkit.inference.writers.geojson import geojson_content
from detkit.inference.writers.journal import Entry
from detkit.inference.writers.label_images import LabelPage, encode_labels
from detkit.inference.writers.label_sets import LabelSets
from detkit.inference.writers.names import GEOJSON, LABEL_IMAGE, PICTURE, VIDEO, Names
from detkit.utils.files import write_json_stream
from detkit.utils.outputs import OutputFolder

_UNDRAWN = "Pictures that could not be written"


class Encoded(NamedTuple):
    """What is left of a frame for the files that frames share."""

    entry: Entry | None  # None if the journal has it
    picture: Image.Image | None
    labels: LabelPage | None


def _has_label_stack(source: Source) -> bool:
    return source.kind in ("stack", "video")


class FrameFiles:
    """Writes the files that belong to one image alone."""

    def __init__(self, output: OutputFolder, model: LoadedModel, names: Names) -> None:
        self._output, self._names = output, names
        self._settings, self._classes = model.settings, model.classes
        self._notices, self._formats = model.runner.notices, model.settings.predict.formats
        self.label_sets = LabelSets(output, model.settings, model.classes, self._notices)

    def targets(self, source: Source) -> Iterator[str]:
        """Yield the files that are made of `source`, as far as is known before it is read."""
        draws, has_labels = self._settings.predict.pictures, "label_images" in self._formats
        wanted = {PICTURE: draws, GEOJSON: "geojson" in self._formats}
        wanted[LABEL_IMAGE] = has_labels and not _has_label_stack(source)
        for image in source.images:
            stem = self._names.stem(image)
            yield from (name.format(stem) for name in filter(wanted.get, wanted))
            yield from self.label_sets.targets(image, stem)
        shared = {VIDEO: draws and source.kind != "image"}
        shared[LABEL_IMAGE] = has_labels and _has_label_stack(source)
        yield from (
            name.format(self._names.stem(source.path)) for name in filter(shared.get, shared)
        )

    def write(self, outcome: Outcome) -> Encoded:
        """Write a frame's files, unless an earlier job has."""
        frame, image, found, _, is_recalled, _ = outcome
        assert image is not None and found is not None
        stem, path = self._names.frame_stem(frame), frame.path
        file = None if frame.source.kind == "video" else path
        calibration = read_calibration(file, self._settings.predict, self._notices)
        entry = None if is_recalled else self._describe(outcome, stem, calibration)
        labels = picture = None
        if "label_images" in self._formats and (entry or _has_label_stack(frame.source)):
            labels = encode_labels(found, path, calibration)
        if labels and not _has_label_stack(frame.source):
            with (
                self._output.replacing(LABEL_IMAGE.format(stem)) as to,
                tifffile.TiffWriter(to) as tiff,
            ):
                labels.write(tiff)
            labels = None
        try:
            if self._settings.predict.pictures:
                edges = self._settings.model.keypoint_head.edge_indices
                picture = draw_prediction(image, found, edges=edges)
            if picture and entry and file:
                with self._output.replacing(PICTURE.format(stem)) as to:
                    picture.save(to, "JPEG", quality=90, subsampling=0)
        except (InputError, MemoryError) as error:
            self._notices.add(_UNDRAWN, example=first_line(error))
        return Encoded(entry, picture, labels)

    def _describe(self, outcome: Outcome, stem: str, calibration: Calibration) -> Entry:
        """Write the frame's labels and GeoJSON, and return its entry."""
        frame, image, found = outcome[:3]
        assert image is not None and found is not None
        name, settings = self._names.name(frame.path), self._settings
        entry = make_entry(found, name, self._classes)
        if {"csv", "geojson"}.intersection(self._formats):
            values = None
            if frame.source.kind == "video":
                values = Raster(frame.content).crop
            elif len(found):
                values = open_values(frame.path, settings.preprocess, image)  # type: ignore[assignment]
            columns, rows = make_table(found, name, self._classes, settings, calibration, values)
            entry |= {"columns": columns, "rows": rows}
            entry |= {"unit": calibration.unit, "seconds": found.seconds}
        if "csv" in self._formats:
            entry["lesson"] = Lesson(list(outcome.doubts), describe_look(image))
        if "geojson" in self._formats:
            records = (dict(zip(columns, row, strict=True)) for row in rows)
            with self._output.replacing(GEOJSON.format(stem)) as path:
                write_json_stream(path, geojson_content(found, records, calibration.georeference))
        if self.label_sets.formats:
            entry |= self.label_sets.write(frame, stem, name, found)
        return entry
