"""COCO's AP and AR: equal to pycocotools' wherever those are right, and without its traps.

The truth is a COCO data set whose images, classes and annotations count from 1, as
`Split.to_coco` makes it, and results use the same numbers.
"""

import collections
import contextlib
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Entry = dict[str, Any]


class _Task(NamedTuple):
    fields: tuple[str, ...]  # that a result needs
    caps: tuple[int, ...] = (1, 10, 100)  # COCO's, on the detections of an image and class
    sizes: tuple[str, ...] = ("", "s", "m", "l")


# With a box beside it, a mask would be sorted into small, medium and large by the box's area.
_TASKS = {
    "bbox": _Task(("bbox",)),
    "segm": _Task(("segmentation",)),
    "keypoints": _Task(("keypoints", "bbox"), caps=(20,), sizes=("", "m", "l")),
}


class TaskResult(NamedTuple):
    metrics: dict[str, Any]  # as `metrics.json` holds them for this task
    precision: np.ndarray  # [10 IoUs, 101 recalls, K]; -1 for a class without ground truth
    evaluator: Any  # the library's, for `analysis`


def detection_cap(truth: Entry, usual: int = 100) -> int:
    """How many detections count per image and class: COCO's `usual`, unless that is too few."""
    counts = collections.Counter(
        (entry["image_id"], entry["category_id"])
        for entry in truth["annotations"]
        if not entry["iscrowd"]
    )
    busiest = max(counts.values(), default=0)
    return usual if busiest <= usual else usual * math.ceil(1.5 * busiest / usual)


def find_tasks(truth: Entry, results: Sequence[Entry], has_masks: bool) -> list[str]:
    """What can be scored. `has_masks` says that the model gives masks, even if it found nothing."""
    labelled = any("segmentation" in e and not e["iscrowd"] for e in truth["annotations"])
    predicted = has_masks or any("segmentation" in entry for entry in results)
    # The truth holds keypoints only for a model, or a results file, that has them too.
    marked = any(entry.get("num_keypoints") for entry in truth["annotations"])
    return ["bbox", *["segm"] * (labelled and predicted), *["keypoints"] * marked]


def score(truth: Entry, results: Sequence[Entry], task: str, library: str = "auto") -> TaskResult:
    """`library` is `hotcoco`, `pycocotools`, or `auto` for the first that is installed."""
    fields, usual, sizes = _TASKS[task]
    cap = detection_cap(truth, usual[-1])
    keys = ("image_id", "category_id", "score", *fields)
    results = [{key: entry[key] for key in keys} for entry in results if fields[0] in entry]
    truth = {**truth, "annotations": [_for_task(entry, task) for entry in truth["annotations"]]}
    options: dict[str, Any] = {"maxDets": sorted({*usual, cap})}
    sigmas = truth.pop("sigmas", None)
    if task == "keypoints":
        options["kpt_oks_sigmas"] = np.array(sigmas)
    evaluator = _run(truth, results, task, options, library)

    precision = np.asarray(evaluator.eval["precision"])[..., -1]  # [T, R, K, A]
    recall = np.asarray(evaluator.eval["recall"])  # [T, K, A, M]
    metrics: dict[str, Any] = _summary(precision)
    metrics |= {f"AP{size}": _mean(precision[..., area]) for area, size in enumerate(sizes) if size}
    metrics |= {f"AR{most}": _mean(recall[:, :, 0, at]) for at, most in enumerate(usual)}
    metrics |= {f"AR{size}": _mean(recall[:, :, area, -1]) for area, size in enumerate(sizes)}
    metrics["max_detections"] = cap
    if task == "keypoints":
        metrics["sigmas"] = sigmas

    objects = collections.Counter(
        e["category_id"]
        for e in truth["annotations"]
        if not e["iscrowd"] and e.get("num_keypoints", 1)
    )
    detections = collections.Counter(entry["category_id"] for entry in results)
    metrics["per_class"] = {
        category["name"]: {
            **_summary(precision[:, :, label]),
            "AR": _mean(recall[:, label, 0, -1]),
            "objects": objects[category["id"]],
            "detections": detections[category["id"]],
        }
        for label, category in enumerate(truth["categories"])
    }
    return TaskResult(metrics, precision[..., 0], evaluator)


def _summary(precision: np.ndarray) -> dict[str, float | None]:
    whole = precision[..., 0]
    return {"AP": _mean(whole), "AP50": _mean(whole[0]), "AP75": _mean(whole[5])}


def _mean(values: np.ndarray) -> float | None:
    known = values[values > -1]
    return float(known.mean()) if known.size else None


def _for_task(entry: Entry, task: str) -> Entry:
    entry = dict(entry)  # pycocotools writes into it
    if task != "keypoints":
        entry.pop("keypoints", None)
        entry.pop("num_keypoints", None)
    if task != "segm":
        entry.pop("segmentation", None)
    elif "segmentation" not in entry:
        # No mask can be right or wrong on an object that has none, so its box is ignored.
        x, y, width, height = entry["bbox"]
        outline = [x, y, x + width, y, x + width, y + height, x, y + height]
        entry |= {"segmentation": [outline], "iscrowd": 1}
    return entry


def _run(truth: Entry, results: list[Entry], task: str, options: Entry, library: str) -> Any:
    if library != "pycocotools":
        try:
            import hotcoco
        except ImportError:
            if library == "hotcoco":
                raise
        else:
            known = hotcoco.COCO(truth)
            return _accumulate(hotcoco.COCOeval(known, known.load_res(results), task), options)

    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO()
        reference.dataset = {"info": {}, **truth}
        reference.createIndex()
        found = reference.loadRes(results) if results else COCO()
        return _accumulate(COCOeval(reference, found, task), options)


def _accumulate(evaluator: Any, options: Entry) -> Any:
    for name, value in options.items():
        setattr(evaluator.params, name, value)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def match_again(evaluator: Any, task: str) -> list[Entry]:
    """The matches of each image and class, for objects of all sizes together."""
    with contextlib.redirect_stdout(io.StringIO()):
        again = type(evaluator)(evaluator.cocoGt, evaluator.cocoDt, task)
        again.params.maxDets = evaluator.params.maxDets[-1:]
        again.params.areaRng, again.params.areaRngLbl = evaluator.params.areaRng[:1], ["all"]
        if task == "keypoints":
            again.params.kpt_oks_sigmas = evaluator.params.kpt_oks_sigmas
        again.evaluate()
    return [entry for entry in again.evalImgs if entry]


def mean_ap(metrics: dict[str, Any]) -> float:
    """What `best.pt` is chosen by: the mean of the tasks' APs."""
    return float(np.mean([figures["AP"] or 0 for figures in metrics.values()]))
