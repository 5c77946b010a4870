"""A validation that does not fit the time budget is limited to a sample, and says so."""

import time

import pytest
import torch
from PIL import Image

from detkit.config import schema
from detkit.data.loading import load_training_data
from detkit.training.clock import Clock
from detkit.training.validation_sample import Costs
from detkit.training.validator import Validator
from detkit.utils.distributed import ProcessGroup
from detkit.utils.notices import Notices
from tests.coco_files import annotation, content, write
from tests.inference.test_tiling import detect

SIZE = 400, 600


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three images of squares and one long bar, each in a grey of its own."""
    root, entries = tmp_path_factory.mktemp("large"), []
    boxes = [(x, y, 16, 16) for y in (30, 170, 215, 330) for x in range(10, 570, 45)]
    boxes.insert(0, (5, 192, 590, 12))
    for number in (1, 2, 3):
        image = Image.new("L", SIZE[::-1])
        for grey, (x, y, width, height) in enumerate(boxes, 100):
            image.paste(grey, (x, y, x + width, y + height))
            entries.append(annotation(len(entries) + 1, number, box=(x, y, width, height)))
        image.save(root / f"{number}.png")
    for name in ("train", "val"):
        write(root / f"{name}.json", content(entries, 3, ["thing"], size=SIZE))
    return root


def prepare(root, monkeypatch, minutes):
    """Return a validator with a faultless model, and the sizes of the images that it is given."""
    keys = {"predict.tile_size": 100, "train.validation_loss_images": 0}
    settings = schema.to_settings({**keys, "data.root": str(root), "train.max_minutes": minutes})
    seen = []

    def runner(image):
        seen.append(image.size)
        return detect(image.convert("L"))

    runner.notices = Notices()
    monkeypatch.setattr(Validator, "_runner", lambda *_: runner)
    split = load_training_data(settings.data, 0).val
    return Validator(split, settings, torch.device("cpu"), ProcessGroup()), seen


def test_the_estimate_runs_one_tile_and_not_whole_images(root, monkeypatch):
    validate, seen = prepare(root, monkeypatch, 60)
    validate.estimate_seconds(None)
    assert seen == [(100, 100)] * 2


@pytest.mark.parametrize(
    ("minutes", "tiles", "sample"),
    [
        (10, 120, None),
        (2, 12, "one window of 175 pixels a side in 3 of the 3 validation images"),
        (0.2, 1, "one window of 100 pixels a side in 1 of the 3 validation images"),
    ],
)
def test_a_sample_fits_the_budget_and_is_scored_fairly(
    root, monkeypatch, caplog, minutes, tiles, sample
):
    validate, seen = prepare(root, monkeypatch, minutes)
    monkeypatch.setattr(Validator, "_measure", lambda *_: Costs(read=0, detect=1))
    assert validate.estimate_seconds(None) == 1 + tiles
    metrics = validate(None).metrics
    assert len(seen) == tiles
    for task in ("bbox", "segm"):
        assert metrics[task]["AP"] == pytest.approx(1) and metrics[task].get("sample") == sample
    assert caplog.text.count(sample or "validation images only") == (2 if sample else 0)


def test_a_budget_with_no_time_to_train_is_reported(caplog):
    train = schema.to_settings({"train.max_minutes": 1}).train
    Clock(train, 10, time.monotonic()).plan(20)
    assert not caplog.text
    Clock(train, 10, time.monotonic()).plan(70)
    assert "leaves nothing of the budget's 60 s" in caplog.text
