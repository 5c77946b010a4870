"""`keypoints` in metrics.json against pycocotools, which is given the very same files."""

import json
import sys

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from detkit.config.schema.keypoints import COCO_SIGMAS
from detkit.errors import InputError

METRICS = {"AP": 0, "AP50": 1, "AP75": 2, "APm": 3, "APl": 4, "AR20": 5, "ARm": 8, "ARl": 9}


def write_files(folder, names, with_boxes=True, max_objects=6, noise=0.05):
    rng, annotations, results = np.random.default_rng(0), [], []
    for image in range(1, 13):
        for _ in range(max_objects if image == 1 else rng.integers(5)):
            corner, size = rng.uniform(0, 300, 2), rng.uniform(20, 200, 2)
            xy = corner + rng.random((len(names), 2)) * size
            seen = rng.integers(3, size=(len(names), 1)) * (rng.random() < 0.85)
            ids = {"image_id": image, "category_id": 4}
            box = {"bbox": [*corner, *size]}
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    **(ids | box),
                    "area": size.prod() * 0.6,
                    "iscrowd": int(rng.random() < 0.1),
                    "keypoints": np.hstack([xy * (seen > 0), seen]).ravel().tolist(),
                    "num_keypoints": int((seen > 0).sum()),
                }
            )
            for _ in range(rng.integers(3) if noise else 1):
                found = xy + rng.normal(0, noise * rng.random(), xy.shape) * size * 2
                points = np.hstack([found, np.ones_like(seen)]).ravel().tolist()
                results.append({**ids, "score": rng.random(), "keypoints": points})
                results[-1] |= box if with_boxes else {}
    ground_truth = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": 500, "width": 500} for n in range(1, 13)
        ],
        "categories": [{"id": 4, "name": "figure", "keypoints": names}],
        "annotations": annotations,
    }
    (folder / "truth.json").write_text(json.dumps(ground_truth))
    (folder / "found.json").write_text(json.dumps(results))
    files = {"predictions": folder / "found.json", "data.val.annotations": folder / "truth.json"}
    return files | {"output_dir": folder / "eval"}


@pytest.mark.parametrize("library", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize(
    ("names", "sigmas", "with_boxes"),
    [(list(COCO_SIGMAS), None, False), (["a", "b", "c", "d"], [0.02, 0.05, 0.1, 0.2], True)],
    ids=["COCO's", "the user's"],
)
def test_oks_is_pycocotools(names, sigmas, with_boxes, library, tmp_path, monkeypatch):
    if library == "pycocotools":
        monkeypatch.setitem(sys.modules, "hotcoco", None)
    files = write_files(tmp_path, names, with_boxes)
    ours = detkit.evaluate(None, files | {"model.keypoint_head.sigmas": sigmas})["keypoints"]
    ground_truth = COCO(tmp_path / "truth.json")
    theirs = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "found.json")), "keypoints")
    if sigmas:
        theirs.params.kpt_oks_sigmas = np.array(sigmas)
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert 0.1 < ours["AP"] < 0.9 and ours["max_detections"] == 20
    expected = {name: theirs.stats[index] for name, index in METRICS.items()}
    assert {name: ours[name] for name in METRICS} == pytest.approx(expected, abs=1e-6)
    assert "at OKS 0.5" in (tmp_path / "eval/report.html").read_text()


def test_perfect_points_in_a_busy_image_score_one(tmp_path):
    files = write_files(tmp_path, ["a", "b", "c"], max_objects=40, noise=0)
    scored = detkit.evaluate(None, files)["keypoints"]
    assert scored["AP"] == pytest.approx(1) and scored["max_detections"] == 60


def test_results_with_another_number_of_points_are_refused(tmp_path):
    files = write_files(tmp_path, ["a", "b", "c"])
    results = json.loads(files["predictions"].read_text())
    results[2]["keypoints"] += [1, 1, 1]
    files["predictions"].write_text(json.dumps(results))
    with pytest.raises(InputError, match=r"result 2 .* each of 3 points"):
        detkit.evaluate(None, files)
