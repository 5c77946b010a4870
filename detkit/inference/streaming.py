"""From frames to predictions, in order, with decoding, resizing and the model overlapped."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from detkit.data.pipeline.workers import count_workers
from detkit.images.arrays import as_image
from detkit.images.windowed import AnyImage
from detkit.inference.active_learning import sum_doubts
from detkit.inference.batching import IMAGE_ERRORS, BatchDetector
from detkit.inference.detecting import to_prediction
from detkit.inference.loading import LoadedModel
from detkit.inference.results import Prediction
from detkit.inference.sources import Frame
from detkit.inference.tracking import Tracker
from detkit.structures import Instances
from detkit.utils.devices import choose_device
from detkit.utils.threads import map_ahead


class Outcome(NamedTuple):
    """What became of a frame: its image and its prediction, or else an error."""

    frame: Frame
    image: AnyImage | None = None
    found: Prediction | None = None
    error: Exception | None = None
    is_recalled: bool = False
    doubts: Sequence[tuple[int, float]] = ()  # of a `Lesson`


def count_threads(model: LoadedModel) -> int:
    """Return how many threads work in each stage beside the model."""
    return max(1, count_workers("auto", choose_device(model.settings.device)))


def predict_frames(
    model: LoadedModel,
    frames: Iterable[Frame],
    threads: int,
    is_live: bool = False,
    recall: Callable[[Frame], Prediction | None] = lambda frame: None,
    on_tile: Callable[[float], None] = lambda share: None,
) -> Iterator[Outcome]:
    """Yield each frame's outcome. Under `predict.track`, each sequence has its own ids.

    Args:
        threads: As in `BatchDetector`, like `is_live` and `on_tile`.
        recall: Gives the detections of a frame that an earlier job has predicted.
    """
    settings = model.settings

    def decode(outcome: Outcome) -> Outcome:
        if isinstance(content := outcome.frame.content, Exception):
            return outcome._replace(error=content)
        try:
            return outcome._replace(image=as_image(content, settings.preprocess))
        except IMAGE_ERRORS as error:
            return outcome._replace(error=error)

    started = (Outcome(frame, found=recall(frame)) for frame in frames)
    decoded = map_ahead(decode, started, threads)
    detect = BatchDetector(model, threads, is_live, on_tile)
    tracker, tracked = None, None
    for outcome, objects in detect((o, o.image if o.found is None else None) for o in decoded):
        frame, image, found = outcome[:3]
        if image is None or isinstance(objects, Exception):
            yield Outcome(frame, error=outcome.error or objects)  # type: ignore[arg-type]
            continue
        doubts = []
        if isinstance(objects, Instances):
            doubts = sum_doubts(objects)
            found = to_prediction(model, objects, (image.height, image.width))
        assert found is not None
        found = dataclasses.replace(found, frame=frame.number, seconds=frame.seconds)
        if settings.predict.track and frame.number is not None:
            if tracker is None or tracked is not frame.source:
                tracker, tracked = Tracker(settings.predict), frame.source
            found = tracker(found)
        yield Outcome(frame, image, found, is_recalled=objects is None, doubts=doubts)
