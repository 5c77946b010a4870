"""The files that the frames of a sequence share: its annotated video and its label stack."""

import contextlib

import tifffile

from detkit.errors import InputError
from detkit.images.video import VideoWriter, opencv
from detkit.inference.loading import LoadedModel
from detkit.inference.sources import Source
from detkit.inference.writers.frame_files import Encoded
from detkit.inference.writers.names import LABEL_IMAGE, VIDEO
from detkit.utils.outputs import OutputFolder


class SequenceFiles(contextlib.ExitStack):
    """The annotated video and the stack of label images of one sequence, open until `close`."""

    def __init__(self, output: OutputFolder, model: LoadedModel, source: Source, stem: str) -> None:
        super().__init__()
        self.source, self._output, self._stem = source, output, stem
        self._notices, self._pages = model.runner.notices, 0
        self._video: VideoWriter | None = None
        self._stack: tifffile.TiffWriter | None = None
        self._can_draw = True

    def add(self, position: int, encoded: Encoded) -> None:
        """Append the frame at `position`."""
        if encoded.picture and self._can_draw:
            try:
                self._video = self._video or self._open_video()
                self._video.add(encoded.picture)
            except InputError as error:
                self._can_draw = False
                self._notices.add("Videos that could not be written", fix=str(error))
        if labels := encoded.labels:
            if self._stack is None:
                path = self.enter_context(self._output.replacing(LABEL_IMAGE.format(self._stem)))
                self._stack = self.enter_context(tifffile.TiffWriter(path))
            for _ in range(self._pages, position):  # skipped frames, so that later ones line up
                labels.blank().write(self._stack)
            labels.write(self._stack)
            self._pages = position + 1

    def _open_video(self) -> VideoWriter:
        opencv()
        name = VIDEO.format(self._stem)
        path = self.enter_context(self._output.replacing(name, own_folder=True))
        return self.enter_context(VideoWriter(path, self.source.rate))
