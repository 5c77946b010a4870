"""No number is so large that it gives a traceback, a hang, or advice about another key."""

import random
import re

import pytest

import detkit
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.footprint import check_footprint
from detkit.errors import InputError
from detkit.utils.memory_limit import memory_limit
from tests import runs
from tests.tiny import TINY

# These are only compared or divided by, so any value works.
UNLIMITED = {
    *("train.max_steps", "train.max_minutes", "train.patience", "train.validation_loss_images"),
    *("train.checkpoint_every_steps", "optim.clip_norm", "optim.warmup_steps", "auto.object_side"),
    *("preprocess.white_level", "preprocess.pixel_std", "model.backbone.norm_eps"),
    *("model.rpn.box_loss_beta", "model.rpn.min_size", "model.box_head.box_loss_beta"),
    *("model.rpn.train_candidates", "model.rpn.test_candidates", "model.detections.min_size"),
}
DIVERGES = "optim.lr"  # which training reports by that name
FORMS = [lambda x: x, lambda x: [x], lambda x: [x] * 2, lambda x: [x] * 3, lambda x: [[x]] * 5]


def numeric_keys():
    """Yield each key that takes numbers, how it holds them, and whether they are integers."""
    for key, known in schema.keys().items():
        for form, number in ((form, number) for number in (0.3, 0.5, 2, 64) for form in FORMS):
            try:
                schema.to_settings({key: form(number)})
            except InputError:
                continue
            if not known.holds_text:
                yield key, form, isinstance(number, int)
            break


NUMERIC = {key: (form, is_integer) for key, form, is_integer in numeric_keys()}


def huge(key, rng):
    form, is_integer = NUMERIC[key]
    return form(10 ** rng.randint(19, 400) if is_integer else 10.0 ** rng.uniform(101, 308))


def test_the_sweep_finds_the_numeric_keys():
    assert UNLIMITED | {"seed", "model.anchors.sizes", "export.input_size"} <= NUMERIC.keys()


@pytest.mark.parametrize(
    "key", [k for k in NUMERIC if k not in {*UNLIMITED, DIVERGES} and not k.startswith("data.")]
)
def test_a_huge_value_is_refused_by_name(key):
    rng = random.Random(key)
    for _ in range(5):
        with pytest.raises(InputError, match=f"^{re.escape(key)}=.*should be less than"):
            schema.to_settings({key: huge(key, rng)})


def test_huge_values_of_the_other_keys_work(shapes, tmp_path):
    rng = random.Random(0)
    values = {key: huge(key, rng) for key in sorted(UNLIMITED)} | {"train.epochs": 0.3}
    # Users write these for "no limit".
    values |= dict.fromkeys(["preprocess.max_long_side", "model.box_head.samples"], 2**63 - 1)
    run = detkit.train("quickstart", runs.values(shapes, tmp_path) | values)
    assert len(runs.lines(run.output_dir / "log.jsonl")) == 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.fpn.channels", 1_000_000),
        ("model.box_head.pool_size", 5000),
        ("model.mask_head.pool_size", 5000),
        ("train.epochs", 1e308),
        ("model.detections.limit", 1_000_000_000),
    ],
)
def test_slips_are_refused_before_anything_is_built(key, value):
    with pytest.raises(InputError, match=f"^Overrides: {key}="):
        detkit.build_model("quickstart", TINY | {key: value}, num_classes=1)


@pytest.mark.parametrize(
    "values",
    [
        {"model.fpn.channels": 30_000},
        {"model.box_head.pool_size": 200},
        {"model.box_head.fc_width": 100_000},
        {"model.mask_head.channels": 4096, "model.mask_head.convs": 100},
        {"model.keypoint_head.channels": 20_000, "model.keypoint_head.enabled": True},
        {"model.rpn.test_proposals": 10**7},
        {"model.detections.limit": 10**8},
        {"preprocess.short_side": 10**5, "preprocess.max_long_side": None},
    ],
)
def test_a_model_too_large_for_the_memory_names_its_keys(values):
    settings, (key, value) = schema.to_settings(values), next(iter(values.items()))
    with pytest.raises(InputError, match=f"there are 32 GB. Lower one of:.* {key}={value}"):
        check_footprint(settings.model, settings.preprocess, 3, 32e9)


def test_the_footprint_is_a_lower_bound():
    model = detkit.build_model("quickstart", TINY | {"model.box_head.fc_width": 999}, num_classes=3)
    settings, weights = model.origin.settings, sum(p.nbytes for p in model.parameters())
    pooled = settings.model.rpn.test_proposals * 16 * 7 * 7 * 4
    assert 2 * weights + pooled < memory_limit()
    check_footprint(settings.model, settings.preprocess, 3, 2 * weights + pooled)
    with pytest.raises(InputError, match="the box head of 3 classes"):
        check_footprint(settings.model, settings.preprocess, 3, weights)


def test_building_checks_the_footprint():
    with pytest.raises(InputError, match=r"Lower one of:.*model.fpn.channels=65536"):
        detkit.build_model("quickstart", TINY | {"model.fpn.channels": 65536}, num_classes=3)


@pytest.mark.parametrize("key", ["train.max_steps", "optim.lr", "data.workers"])
def test_true_is_no_number(key):
    with pytest.raises(InputError, match=f"{key}=true: should be a number"):
        schema.to_settings({key: True})


def test_a_key_that_a_file_sets_twice_is_reported(tmp_path, messages):
    (tmp_path / "own.yaml").write_text("optim: {lr: 0.1}\noptim.lr: 0.0002\n")
    assert Config(tmp_path / "own.yaml").settings().optim.lr == 0.0002
    assert "sets optim.lr twice" in messages()
