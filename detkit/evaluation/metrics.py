"""COCO's AP and AR: equal to pycocotools' wherever those are right, and without its pitfalls.

The ground truth is a COCO data set whose image, category and annotation ids count from 1, as
`Split.to_coco` makes it. Results use the same ids.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from detkit.data.formats.json_file import gc_paused
from detkit.data.rasterizing import encode, is_heavy, to_polygon
from detkit.evaluation.crowded import best_results, split_crowded
from detkit.structures import Size
from detkit.utils.console import mute_prints

Entry = dict[str, Any]


class _Task(NamedTuple):
    fields: tuple[str, ...]  # the fields that a result needs
    caps: tuple[int, ...] = (1, 10, 100)  # COCO's maxDets, per image and class
    sizes: tuple[str, ...] = ("", "s", "m", "l")


# With a box beside it, a mask would be sorted into small, medium and large by the box's area.
_TASKS = {
    "bbox": _Task(("bbox",)),
    "segm": _Task(("segmentation",)),
    "keypoints": _Task(("keypoints", "bbox"), caps=(20,), sizes=("", "m", "l")),
}


class TaskResult(NamedTuple):
    """The scores of one task: `bbox`, `segm` or `keypoints`."""

    metrics: dict[str, Any]  # as `metrics.json` holds them for this task
    precision: np.ndarray  # [10 IoUs, 101 recalls, K]; -1 for a class without ground truth
    evaluator: Any  # the library's COCOeval, for `analysis`
    images: dict[int, int]  # for each of its ids that is a part of a crowded image, that image's


def detection_cap(ground_truth: Entry, default: int = 100) -> int:
    """Return maxDets per image and class: COCO's `default`, raised if an image has more objects."""
    counts = collections.Counter(
        (entry["image_id"], entry["category_id"])
        for entry in ground_truth["annotations"]
        if not entry["iscrowd"]
    )
    max_objects = max(counts.values(), default=0)
    return default if max_objects <= default else default * math.ceil(1.5 * max_objects / default)


def find_tasks(ground_truth: Entry, results: Sequence[Entry], has_masks: bool) -> list[str]:
    """Return the tasks that can be scored: `bbox`, and possibly `segm` and `keypoints`.

    `has_masks` says that the model predicts masks, even if it detected nothing.
    """
    labelled = any("segmentation" in e and not e["iscrowd"] for e in ground_truth["annotations"])
    predicted = has_masks or any("segmentation" in entry for entry in results)
    # The ground truth holds keypoints only for a model, or a results file, that has them too.
    has_keypoints = any(entry.get("num_keypoints") for entry in ground_truth["annotations"])
    return ["bbox", *["segm"] * (labelled and predicted), *["keypoints"] * has_keypoints]


@gc_paused()
def score(
    ground_truth: Entry, results: Sequence[Entry], task: str, library: str = "auto"
) -> TaskResult:
    """Evaluate `results` against `ground_truth` for one task.

    `library` is `hotcoco`, `pycocotools`, or `auto` for the first of them that is installed.
    """
    fields, caps, sizes = _TASKS[task]
    cap = detection_cap(ground_truth, caps[-1])
    keys = ("image_id", "category_id", "score", *fields)
    results = [{key: entry[key] for key in keys} for entry in results if fields[0] in entry]
    frames = {image["id"]: (image["height"], image["width"]) for image in ground_truth["images"]}
    annotations = [_for_task(e, task, frames[e["image_id"]]) for e in ground_truth["annotations"]]
    ground_truth = {**ground_truth, "annotations": annotations}
    options: dict[str, Any] = {"maxDets": sorted({*caps, cap})}
    sigmas = ground_truth.pop("sigmas", None)
    if task == "keypoints":
        options["kpt_oks_sigmas"] = np.array(sigmas)
    # OKS does not depend on overlap.
    parts = None if task == "keypoints" else split_crowded(ground_truth, results, task, cap)
    if parts:
        evaluator = _run(parts.ground_truth, parts.results, task, {"maxDets": [cap]}, library)
        # The lower caps count detections in the whole image.
        best = best_results(results, caps[-1])
        capped = _run(ground_truth, best, task, {"maxDets": list(caps)}, library)
    else:
        evaluator = capped = _run(ground_truth, results, task, options, library)

    curves = evaluator.eval  # hotcoco copies them each time
    precision = np.asarray(curves["precision"])[..., -1]  # [T, R, K, A]
    recall = np.asarray(curves["recall"])  # [T, K, A, M]
    del curves
    metrics: dict[str, Any] = _summary(precision)
    metrics |= {f"AP{size}": _mean(precision[..., area]) for area, size in enumerate(sizes) if size}
    by_cap = np.asarray(capped.eval["recall"]) if parts else recall
    metrics |= {f"AR{most}": _mean(by_cap[:, :, 0, index]) for index, most in enumerate(caps)}
    metrics |= {f"AR{size}": _mean(recall[:, :, area, -1]) for area, size in enumerate(sizes)}
    metrics["max_detections"] = cap
    if task == "keypoints":
        metrics["sigmas"] = sigmas

    objects = collections.Counter(
        e["category_id"]
        for e in ground_truth["annotations"]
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
        for label, category in enumerate(ground_truth["categories"])
    }
    return TaskResult(metrics, precision[..., 0].copy(), evaluator, parts.images if parts else {})


def _summary(precision: np.ndarray) -> dict[str, float | None]:
    whole = precision[..., 0]
    return {"AP": _mean(whole), "AP50": _mean(whole[0]), "AP75": _mean(whole[5])}


def _mean(values: np.ndarray) -> float | None:
    known = values[values > -1]
    return float(known.mean()) if known.size else None


def _for_task(entry: Entry, task: str, size: Size) -> Entry:
    entry = dict(entry)  # pycocotools writes into it
    if task != "keypoints":
        entry.pop("keypoints", None)
        entry.pop("num_keypoints", None)
    if task != "segm":
        entry.pop("segmentation", None)
    elif "segmentation" not in entry:
        # No mask can be right or wrong on an object that has none, so its box is ignored.
        x, y, width, height = entry["bbox"]
        outline = np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
        entry |= {"segmentation": to_polygon([outline], *size), "iscrowd": 1}
    elif isinstance(polygon := entry["segmentation"], list) and is_heavy(polygon, *size):
        rle = encode(polygon, *size)
        entry["segmentation"] = rle | {"counts": rle["counts"].decode("ascii")}
    return entry


def _run(ground_truth: Entry, results: list[Entry], task: str, options: Entry, library: str) -> Any:
    if library != "pycocotools":
        try:
            import hotcoco
        except ImportError:
            if library == "hotcoco":
                raise
        else:
            coco_gt = hotcoco.COCO(ground_truth)
            return _accumulate(hotcoco.COCOeval(coco_gt, coco_gt.load_res(results), task), options)

    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with mute_prints():
        coco_gt = COCO()
        coco_gt.dataset = {"info": {}, **ground_truth}
        coco_gt.createIndex()
        coco_dt = coco_gt.loadRes(results) if results else COCO()
        return _accumulate(COCOeval(coco_gt, coco_dt, task), options)


def _accumulate(evaluator: Any, options: Entry) -> Any:
    for name, value in options.items():
        setattr(evaluator.params, name, value)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def per_image_matches(evaluator: Any, task: str) -> list[Entry]:
    """Return COCOeval's `evalImgs`, recomputed for the area range "all" and the largest maxDets."""
    with mute_prints():
        rerun = type(evaluator)(evaluator.cocoGt, evaluator.cocoDt, task)
        rerun.params.maxDets = evaluator.params.maxDets[-1:]
        rerun.params.areaRng, rerun.params.areaRngLbl = evaluator.params.areaRng[:1], ["all"]
        if task == "keypoints":
            rerun.params.kpt_oks_sigmas = evaluator.params.kpt_oks_sigmas
        rerun.evaluate()
    return [entry for entry in rerun.evalImgs if entry]


def mean_ap(metrics: dict[str, Any]) -> float:
    """Return the mean of the tasks' APs, by which `best.pt` is chosen."""
    return float(np.mean([figures["AP"] or 0 for figures in metrics.values()]))
