import collections
import json

import numpy as np
import pytest

from detkit.benchmark import auditing
from detkit.benchmark.spoiling import Fault, spoil
from detkit.cli import main
from detkit.config.compose import Config
from detkit.data.synthetic import generate_shapes
from tests.coco_files import load
from tests.tiny import TINY


def test_spoiling_changes_the_labels_that_it_names_and_no_other(shapes):
    split = load(shapes).train
    spoilt, faults = spoil(split, 0.5, seed=0)
    kinds = collections.Counter(fault.kind for fault in faults)
    assert len(kinds) == 4 and max(kinds.values()) - min(kinds.values()) <= 1

    def labels(own):
        rows = zip(own.objects, own.corners(own.objects).round(3).tolist(), strict=True)
        return {(row["image"], row["label"], *box) for row, box in rows}

    new = {(image, *box) for image, _, *box in labels(spoilt) - labels(split)}
    assert new == {(f.image, *f.box.round(3)) for f in faults if f.kind != "missing"}
    assert len(labels(split) - labels(spoilt)) == len(faults) - kinds["spurious"]


def test_a_fault_counts_once_and_only_in_its_own_place():
    faults = [Fault(kind, 0, np.array([0.0, 0, 10, 10])) for kind in ("missing", "class")]
    near, exact = {"image": "a", "bbox": [1, 0, 10, 10]}, {"image": "a", "bbox": [0, 0, 10, 10]}
    suspects = [own | {"kind": "missing"} for own in (near, near, exact)]
    suspects += [own | {"kind": "spurious"} for own in (near, exact | {"image": "b"}, exact)]
    hits = auditing.find_planted(suspects, ["val", *["train"] * 5], faults, ["a", "b"])
    assert {row: fault.kind for row, fault in hits.items()} == {1: "missing", 5: "class"}


@pytest.mark.slow
def test_a_model_that_learnt_from_faults_finds_them(tmp_path, monkeypatch):
    def tiny(preset, keys):
        return Config("quickstart", TINY | keys) if preset else Config(None, keys)

    monkeypatch.setattr(auditing, "Config", tiny)
    root = generate_shapes(tmp_path / "data", train=120, val=8, size=(64, 96))
    words = ["suite=audit", "train.max_minutes=null", "train.max_steps=600", f"data.root={root}"]
    assert main(["benchmark", *words, f"output_dir={tmp_path / 'out'}"]) == 0
    (case,) = json.loads((tmp_path / "out/benchmark.json").read_text())["cases"]
    assert case["precision"] > 0.4 and case["fixed"] > 0  # chance is 0.1
