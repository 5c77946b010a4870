"""Per-object attributes, from a COCO file to the targets of a batch."""

import json
import math

import pytest
import torch

import detkit
from detkit.errors import InputError
from tests import runs
from tests.extending.parts import entry

ECHO = {"model.extra_heads": {"echo": entry("Echo")}}


def load(shapes, tmp_path, attributes_of, **changes):
    """`attributes_of(number, annotation)` labels both splits."""
    for split in ("train", "val"):
        content = json.loads((shapes / f"{split}.json").read_text())
        for number, annotation in enumerate(content["annotations"]):
            annotation["attributes"] = attributes_of(number, annotation)
        content["annotations"].insert(1, {"image_id": 999, "attributes": {}})  # which is left out
        (tmp_path / f"{split}.json").write_text(json.dumps(content))
    folders = {f"data.{split}.images": shapes / "images" for split in ("train", "val")}
    return detkit.load_data(
        "quickstart", runs.values(tmp_path, tmp_path, **ECHO | folders | changes)
    )


def cycle(*values):
    return lambda number, _: {"a": values[number % len(values)]}


@pytest.mark.parametrize(
    ("values", "listed", "targets"),
    [
        (["b", "a ", "a"], ["a", "b"], [1, 0, 0]),
        ([True, "False", "TRUE"], ["false", "true"], [1, 0, 1]),
        ([False], ["false", "true"], [0]),
        ([1.5, 2, "3"], None, [1.5, 2, 3]),
        (["12.5", "3"], None, [12.5, 3]),
        (["2", "1"], ["1", "2"], [1, 0]),
        (["x", "", None, "__undefined__"], ["x"], [0, math.nan, math.nan, math.nan]),
        ([4, math.nan], None, [4, math.nan]),
    ],
)
def test_values_as_people_label_them(values, listed, targets, shapes, tmp_path, messages):
    data = load(shapes, tmp_path, cycle(*values))
    assert data.build_model().roi_heads.branches["extra_echo"].head.given[2] == {"a": listed}
    found = torch.cat([own.attributes[own.valid][:, 0] for _, own in data.val_loader()])
    assert found[: len(values)].tolist() == pytest.approx(targets, nan_ok=True)
    assert "attribute values" not in messages() and "not plain" not in messages()


def test_attributes_stay_with_their_objects_under_augmentation(shapes, tmp_path):
    busy = {"augment.zoom": [0.7, 2.5], "augment.copy_paste": 0.5, "augment.quarter_turn": 0.5}
    data = load(shapes, tmp_path, lambda _, own: {"label": own["category_id"] - 1}, **busy)
    for _, targets in data.train_loader():
        assert torch.equal(
            targets.attributes[targets.valid][:, 0].long(), targets.labels[targets.valid]
        )


@pytest.mark.parametrize(
    ("values", "table", "words"),
    [
        (["a", "b"], {"a": ["a"]}, "do not fit model.attributes; not learnt (a=b"),
        ([1, "n/a", 1e99], "auto", "do not fit model.attributes; not learnt (a=n/a"),
        (["a", ["b"]], "auto", "attributes that are not plain values"),
    ],
)
def test_what_cannot_be_learnt_is_counted(values, table, words, shapes, tmp_path, messages):
    load(shapes, tmp_path, cycle(*values), model__attributes=table)
    assert words in messages()


def test_a_typed_table_takes_numbers_and_flags_as_values(shapes, tmp_path):
    data = load(shapes, tmp_path, cycle(3.0, True), model__attributes={"a": [True, 3]})
    _, targets = next(iter(data.val_loader()))
    assert targets.attributes[targets.valid][:2, 0].tolist() == [1, 0]


def test_free_text_is_left_out(shapes, tmp_path, messages, monkeypatch):
    monkeypatch.setattr("detkit.data.attributes.MAX_VALUES", 5)
    load(shapes, tmp_path, lambda number, _: {"a": "x", "note": f"n{number}"})
    assert "model.attributes={a:[x]}: the attributes in the labels, except note" in messages()


def test_an_attribute_that_the_labels_lack_is_refused(shapes, tmp_path):
    with pytest.raises(InputError, match=r"train\.json.*'colour'\. Did you mean 'color'"):
        load(shapes, tmp_path, lambda *_: {"color": 1}, model__attributes={"colour": None})


class DropFirst:
    def __call__(self, example, rng):
        fields = ("boxes", "labels", "masks", "has_mask")
        return example._replace(**{name: getattr(example, name)[1:] for name in fields})


def test_a_transform_cannot_shift_them_to_other_objects(shapes, tmp_path):
    data = load(shapes, tmp_path, cycle(1), augment__extra=[{"_target_": f"{__name__}.DropFirst"}])
    with pytest.raises(InputError, match=r"DropFirst gives .*example\.select"):
        next(iter(data.train_loader()))


def test_a_model_without_extra_heads_does_not_read_them(shapes, tmp_path):
    data = detkit.load_data("quickstart", runs.values(shapes, tmp_path))
    assert next(iter(data.train_loader()))[1].attributes is None
