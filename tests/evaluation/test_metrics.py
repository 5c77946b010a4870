import contextlib
import copy
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detkit.data.formats.coco_results import read_results
from detkit.data.masks import encode
from detkit.errors import InputError
from detkit.evaluation import analysis
from detkit.evaluation.metrics import find_tasks, score
from tests.coco_files import annotation, content, read, read_file

TWELVE = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
LIBRARIES = ["hotcoco", "pycocotools"]


def result(entry, score=1.0, size=(60, 80), **changes):
    rle = encode(entry["segmentation"], *size)
    rle["counts"] = rle["counts"].decode()
    keys = ("image_id", "category_id", "bbox")
    return {**{key: entry[key] for key in keys}, "segmentation": rle, "score": score, **changes}


def random_case(seed, size=(200, 260)):
    """Return ground truth and results with crowds, tied scores and IoUs, and borderline areas."""
    rng = np.random.default_rng(seed)
    entries, results = [], []
    for number in range(1, 90):
        box = [
            *(8 * rng.integers(0, 12, 2)).tolist(),
            *rng.choice([16, 32, 48, 96, 104], 2).tolist(),
        ]
        image, category = int(rng.integers(1, 8)), int(rng.integers(1, 4))
        entries.append(annotation(number, image, category, box, iscrowd=int(rng.random() < 0.1)))
        for _ in range(rng.integers(0, 3)):
            moved = (np.array(box) + rng.choice([0, 0, 2, 8], 4)).tolist()
            guess = annotation(
                0, image, category if rng.random() < 0.8 else int(rng.integers(1, 5)), moved
            )
            results.append(result(guess, int(rng.integers(1, 10)) / 10, size))
    return content(entries, images=8, names="abcd", size=size), results


def raw_pycocotools(data, results, task):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = copy.deepcopy(data)
        ground_truth.createIndex()
        other = "bbox" if task == "segm" else "segmentation"
        found = ground_truth.loadRes(
            [{k: v for k, v in entry.items() if k != other} for entry in results]
        )
        evaluator = COCOeval(ground_truth, found, task)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return [None if value == -1 else value for value in evaluator.stats]


def ours(tmp_path, data, results, task="bbox", library="auto"):
    split, _ = read(tmp_path, data)
    (tmp_path / "results.json").write_text(json.dumps(results))
    return score(split.to_coco(), read_results(tmp_path / "results.json", split), task, library)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(4))
def test_all_twelve_metrics_equal_pycocotools(tmp_path, seed, task, library):
    data, results = random_case(seed)
    metrics = ours(tmp_path, data, results, task, library).metrics
    expected = raw_pycocotools(data, results, task)
    assert 0.05 < expected[0] < 0.95
    assert [metrics[name] for name in TWELVE] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("task", ["bbox", "segm"])
def test_the_published_sample_results(real_data, task, library):
    folder = real_data / "data/coco_eval"
    expected = json.loads((folder / "expected_stats.json").read_text())[task]
    split, _ = read_file(folder / expected["gt"])
    metrics = score(
        split.to_coco(), read_results(folder / expected["results"], split), task, library
    ).metrics
    assert [metrics[name] for name in TWELVE] == pytest.approx(expected["stats"], abs=1e-6)


CROWDED = [annotation(n + 1, box=(3 * (n % 25), 3 * (n // 25), 2, 2)) for n in range(450)]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "entries",
    [CROWDED, [annotation(0), annotation(1, 2)], [annotation(5), annotation(5, 2)]],
    ids=["450 objects", "id 0", "repeated ids"],
)
def test_perfect_predictions_score_one_where_pycocotools_does_not(tmp_path, entries, library):
    data, results = content(entries), [result(entry) for entry in entries]
    assert raw_pycocotools(data, results, "bbox")[0] < 0.6
    for task in ("bbox", "segm"):
        metrics = ours(tmp_path, data, results, task, library).metrics
        assert (metrics["AP"], metrics["AR"]) == pytest.approx((1, 1))
        assert metrics["max_detections"] >= len(entries)


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_detections_score_zero_and_no_ground_truth_scores_null(tmp_path, library):
    assert ours(tmp_path, content(), [], "segm", library).metrics["AP"] == 0
    alarm = [result(annotation(category=2))]
    per_class = ours(tmp_path, content(), alarm, library=library).metrics["per_class"]
    assert (per_class["cat"]["AP"], per_class["dog"]["AP"], per_class["dog"]["detections"]) == (
        0,
        None,
        1,
    )
    assert ours(tmp_path, content([]), alarm, library=library).metrics["AP"] is None


def test_an_object_without_a_mask_costs_no_mask_ap(tmp_path):
    data = content([annotation(1), annotation(2, 2, segmentation=[])])
    for results in (
        [result(annotation(1))],
        [result(annotation(1), 0.5), result(annotation(2, 2))],
    ):
        assert ours(tmp_path, data, results, "segm").metrics["AP"] == pytest.approx(1)


def test_boxes_are_not_scored_as_masks(tmp_path):
    ground_truth = read(tmp_path, content())[0].to_coco()
    assert find_tasks(ground_truth, [{"bbox": [1, 2, 3, 4]}], has_masks=False) == ["bbox"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_id": 9}, "image_id 9 is not in"),
        ({"category_id": 0}, "category_id 0 is not in"),
        ({"score": None}, "no 'score'"),
        ({"bbox": [1, 2, 3, float("nan")]}, "its bbox"),
        ({"segmentation": {"size": [60, 80], "counts": [5, 10**9]}}, "do not add up"),
        ({"segmentation": {"size": [2, 2], "counts": [2, 2]}}, "its mask has size"),
    ],
)
def test_bad_results_are_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=rf"results\.json: result 1 .*{cause}"):
        ours(tmp_path, content(), [result(annotation()), {**result(annotation()), **changes}])


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_bootstrap_scores_a_draw_as_if_its_images_were_copied(tmp_path, library):
    data, results = random_case(0)
    for index, entry in enumerate(results):  # the order of ties is the one thing that may differ
        entry["score"] += index * 1e-6
    scored = ours(tmp_path, data, results, library=library)
    matches = analysis.collect_matches(scored, "bbox")
    weights = np.array([[1] * 8, [0, 1, 1, 0, 1, 1, 0, 1]])
    kept = {image + 1 for image in np.flatnonzero(weights[1])}
    part = {**data, "annotations": [e for e in data["annotations"] if e["image_id"] in kept]}
    expected = raw_pycocotools(part, [e for e in results if e["image_id"] in kept], "bbox")[0]
    assert analysis.weighted_ap(matches, weights) == pytest.approx([scored.metrics["AP"], expected])
    low, high = analysis.ap_interval(matches, 8)
    assert low < scored.metrics["AP"] < high


def test_each_kind_of_error_the_threshold_and_the_confusions(tmp_path):
    entries = [annotation(n, n) for n in range(1, 6)]
    results = [
        result(annotation(image=1), 0.9),
        result(annotation(image=2), 0.8),
        result(annotation(image=2), 0.3),  # duplicate
        result(annotation(image=3, category=2), 0.3),  # classification
        result(annotation(image=4, box=(20, 10, 20, 20)), 0.3),  # localization
        result(annotation(image=5, box=(50, 35, 20, 20)), 0.3),  # background, and its object missed
    ]
    scored = ours(tmp_path, content(entries, images=5), results)
    counts = {kind: count for kind, (_, count) in analysis.ap_lost(scored).items()}
    assert counts == {"Cls": 1, "Loc": 1, "Both": 0, "Dupe": 1, "Bkg": 1, "Miss": 1}
    matches = analysis.collect_matches(scored, "bbox")
    best = analysis.best_threshold(analysis.f1_curve(matches))
    assert 0.3 <= best.score < 0.8 and (best.precision, best.recall) == (1, 0.4)
    assert analysis.errors_by_image(matches, 5, 0.1).tolist() == [
        [0, 0],
        [0, 1],
        [1, 1],
        [1, 1],
        [1, 1],
    ]
    assert analysis.confusions(scored, 0.1).tolist() == [[2, 1, 2], [0, 0, 0], [3, 0, 0]]


def test_a_whole_data_set_of_results_is_matched_by_name(tmp_path):
    found = content(
        [result(annotation(image=n, category=2)) for n in (1, 2)],
        names=["Dog", "Cat"],
        prefix="val/",
    )
    assert ours(tmp_path, content(), found).metrics["AP"] == pytest.approx(1)
    found["images"].append({"id": 3, "file_name": "train/1.png"})
    with pytest.raises(InputError, match=r"val/1\.png, train/1\.png cannot be told apart"):
        ours(tmp_path, content(), found)
