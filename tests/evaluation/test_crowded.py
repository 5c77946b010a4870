import math

import numpy as np
import pytest

from detkit.evaluation import analysis, crowded
from detkit.evaluation.metrics import score
from tests.coco_files import annotation, content, read
from tests.evaluation.test_metrics import result

SIZE = 330, 330


def crowded_case(seed, count=170):
    """Return touching objects of two classes, with crowds, tied scores and every kind of error."""
    rng = np.random.default_rng(seed)
    entries, results = [], []
    for number in range(1, count + 1):
        box = [*(4 * rng.integers(0, 70, 2)).tolist(), *rng.choice([12, 20, 40], 2).tolist()]
        image, category = 1 + (number % 9 == 0), 1 + (number % 5 == 0)
        entries.append(annotation(number, image, category, box, iscrowd=int(number % 31 == 0)))
        for _ in range(rng.integers(0, 5)):
            moved = (np.array(box) + rng.choice([0, 0, 2, 8], 4)).tolist()
            guess = annotation(0, image, category if rng.random() < 0.8 else 3 - category, moved)
            results.append(result(guess, int(rng.integers(0, 10)) / 10, SIZE))
    return content(entries, size=SIZE), results


def figures(scored, task, has_ties):
    matches = analysis.collect_matches(scored, task)
    metrics = dict(scored.metrics)
    lost, confusions = analysis.ap_lost(scored) or {}, analysis.confusions(scored, 0.3)
    if has_ties:  # these two rank tied detections of different classes in an order of their own
        lost, confusions = {}, None
    return [
        *(value for own in metrics.pop("per_class").values() for value in own.values()),
        *metrics.values(),
        *analysis.errors_by_image(matches, 2, 0.3).ravel(),
        *analysis.ap_interval(matches, 2),
        *analysis.best_threshold(analysis.f1_curve(matches)),
        *(value for pair in lost.values() for value in pair),
        *([] if confusions is None else confusions.ravel()),
    ]


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize(
    ("library", "has_ties"), [("hotcoco", False), ("hotcoco", True), ("pycocotools", True)]
)
def test_an_image_scores_the_same_in_parts(tmp_path, monkeypatch, library, has_ties, task):
    data, results = crowded_case(seed=int(has_ties))
    for index, entry in enumerate([] if has_ties else results):
        entry["score"] += index * 1e-6
    truth = read(tmp_path, data)[0].to_coco()
    monkeypatch.setattr(crowded, "_MAX_PAIRS", math.inf)
    whole = score(truth, results, task, library)
    monkeypatch.setattr(crowded, "_MAX_PAIRS", 5000)
    in_parts = score(truth, results, task, library)
    assert not whole.images and len(in_parts.images) > 3
    expected = figures(whole, task, has_ties)
    assert figures(in_parts, task, has_ties) == pytest.approx(expected, abs=1e-9)


def test_the_confusion_matrix_counts_every_detection(tmp_path):
    entries = [
        annotation(n + 1, 1, 1 + n % 2, (4 * (n % 15), 4 * (n // 15), 3, 3)) for n in range(180)
    ]
    truth = read(tmp_path, content(entries))[0].to_coco()
    scored = score(truth, [result(entry) for entry in entries], "bbox")
    assert analysis.confusions(scored, 0.5).diagonal().tolist() == [90, 90, 0]
