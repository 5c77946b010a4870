"""The loaders, `make_batch`, changing a built model, and `save`."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from torch import nn
from torch.nn.utils import parametrizations

import detkit
from detkit.errors import InputError
from tests import runs
from tests.extending.parts import LoRA, entry
from tests.models.cases import SMALL, make_batch, take_step

NAMES = ["a", "b", "c"]


def build(**changes):
    torch.manual_seed(0)
    overrides = SMALL | {"preprocess.short_side": None} | changes
    return detkit.build_model("quickstart", overrides, num_classes=3)


def same(first, second):
    torch.testing.assert_close(list(map(tuple, first)), list(map(tuple, second)), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_gives_the_trainers_batches_epoch_after_epoch(
    workers, shapes, tmp_path, monkeypatch
):
    seen, losses = [], detkit.RCNN.losses
    monkeypatch.setattr(
        detkit.RCNN, "forward", lambda *given: seen.append(given[1:]) or losses(*given)
    )
    runs.train(shapes, tmp_path, train__max_steps=12)
    data = detkit.load_data("quickstart", runs.values(shapes, tmp_path, data__workers=workers))
    loader = data.train_loader()
    assert len(loader) == 6 and data.class_names == ["circle", "triangle", "star"]
    for ours, theirs in zip([*loader, *loader], seen, strict=True):
        same(ours, theirs)
    same(next(iter(data.train_loader(first_epoch=1))), seen[6])


def test_a_saved_model_keeps_the_ids_and_the_held_out_images(shapes, tmp_path, messages):
    content = json.loads((shapes / "train.json").read_text())
    for own, key in (("categories", "id"), ("annotations", "category_id")):
        content[own] = [row | {key: 10 * row[key]} for row in content[own]]
    (file := tmp_path / "all.json").write_text(json.dumps(content))
    source = {"data.root": file, "data.train.images": shapes / "images"}
    data = detkit.load_data("quickstart", runs.values(shapes, tmp_path) | source)
    detkit.save(data.build_model(), saved := tmp_path / "new/model.pt", data.class_names)
    assert [own.id for own in detkit.Predictor(saved).classes] == [10, 20, 30]
    detkit.evaluate(saved, source | {"output_dir": tmp_path / "eval"})
    assert "Scoring the 2 images that training held out" in messages()


def test_make_batch_agrees_with_the_loader(shapes, tmp_path):
    changes = {"preprocess.short_side": 96, "model.extra_heads": {"tint": entry("Tint")}}
    data = detkit.load_data("quickstart", runs.values(shapes, tmp_path, **changes))
    coco, images, objects = COCO(shapes / "val.json"), [], []
    for id in (1, 2):
        images.append(shapes / "images" / coco.imgs[id]["file_name"])
        rows = coco.imgToAnns[id]
        boxes = np.array([row["bbox"] for row in rows])
        objects.append(
            {
                "boxes": torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])),
                "labels": [row["category_id"] - 1 for row in rows],
                "masks": [coco.annToMask(row) for row in rows],
                "attributes": {"tint": [row["attributes"]["tint"] for row in rows]},
            }
        )
    pixels, targets = detkit.make_batch(data.build_model(), images, objects)
    expected = next(iter(data.val_loader()))
    torch.testing.assert_close(pixels, expected[0])
    torch.testing.assert_close(targets._replace(masks=None), expected[1]._replace(masks=None))
    ours, theirs = (own.masks[own.valid] > 127 for own in (targets, expected[1]))
    assert ((ours & theirs).sum((1, 2)) > 0.8 * (ours | theirs).sum((1, 2))).all()


GOOD = {"boxes": [[2, 3, 30, 20]], "labels": [2], "masks": np.ones((1, 40, 50), bool)}


def test_make_batch_takes_an_image_without_objects_and_a_box_past_the_edge():
    empty, far = {name: [] for name in GOOD}, GOOD | {"boxes": [[45, 35, 500, 400]]}
    model = build()
    batch = detkit.make_batch(
        model, [Image.new("L", (50, 40)), torch.rand(3, 40, 50)], [empty, far]
    )
    assert batch[1].valid.tolist() == [[False], [True]]
    assert batch[1].boxes[1].tolist() == [[45, 35, 50, 40]]
    take_step(model, [own.to("cpu") for own in batch])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"labels": [3]}, "label 3 is not one of 0 to 2"),
        ({"labels": [0, 1]}, r"'labels' is \[2\], and must be \[1\]"),
        ({"boxes": [2, 3, 30, 20]}, r"'boxes' is \[4\], and must be \[N, 4\]"),
        ({"boxes": [[20, 30, 10, 5]]}, "covers no part of the image"),
        ({"boxes": [[2, 3, np.inf, 20]]}, "covers no part of the image"),
        ({"masks": np.ones((1, 50, 40))}, r"must be \[1, 40, 50\]"),
        ({"masks": None}, "model.mask_head.enabled=false"),
        ({"attributes": {"tint": ["red"]}}, "tint=red is not one of warm"),
        ({"attributes": ...}, "'attributes' is missing"),
        ({"attributes": {"tnit": ["warm"]}}, "Did you mean 'tint'"),
    ],
)
def test_make_batch_names_a_mistake(change, words):
    model = build(**{"model.attributes": {"tint": ["warm"]}})
    good = GOOD | {"attributes": {}}
    bad = {name: value for name, value in (good | change).items() if value is not ...}
    with pytest.raises(InputError, match=f"in image 1, .*{words}"):
        detkit.make_batch(model, [torch.rand(3, 40, 50)] * 2, [good, bad])


def test_a_normalised_image_is_refused():
    with pytest.raises(InputError, match="normalised already"):
        detkit.make_batch(build(), [(torch.rand(3, 40, 50) - 0.45) / 0.22], [GOOD])


def replace(model, path, change):
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, change(model.get_submodule(path)))


def assert_saved_as_it_predicts(wrapped, model, tmp_path):
    detkit.save(wrapped, tmp_path / "model.pt", NAMES)
    images, _ = make_batch((1,))
    images = detkit.Images(images.pixels, torch.tensor([images.pixels.shape[2:]]))
    with torch.no_grad():
        expected = model.eval().predict(images)
    found = detkit.Predictor(tmp_path / "model.pt", 0.05)(images.pixels[0])
    assert found.names == [NAMES[label] for label in expected.labels[expected.valid]] != []
    torch.testing.assert_close(found.boxes, expected.boxes[expected.valid], atol=1e-2, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores[expected.valid], atol=1e-4, rtol=0)


def test_compiled_parts_are_saved_unwrapped(tmp_path):
    model = build()
    for path in ("backbone", "neck", "rpn.head", "roi_heads.box.classes", "roi_heads.box"):
        replace(model, path, torch.compile)
    with torch.compiler.set_stance("force_eager"):
        take_step(model, make_batch())
        assert_saved_as_it_predicts(torch.compile(model), model, tmp_path)


def test_lora_trains_and_is_merged(tmp_path):
    model = build()
    for path in ("box.fcs.0", "box.classes", "box.deltas", "branches.mask.classes"):
        replace(model, f"roi_heads.{path}", LoRA)
    parametrizations.weight_norm(model.neck.outputs[0])
    take_step(model, make_batch())  # every adapter has a gradient
    assert_saved_as_it_predicts(model, model, tmp_path)


@pytest.mark.parametrize(
    "path",
    [
        "rpn.head.convs.0",
        "rpn.head.objectness",
        "roi_heads.branches.mask.upsample",
        "roi_heads.branches.mask.classes",
    ],
)
def test_a_layer_whose_weight_is_read_directly_is_called_once_it_is_wrapped(path, monkeypatch):
    monkeypatch.setattr("detkit.ops.fast_paths.is_enabled", lambda device: True)
    model, calls = build(), []
    expected, _ = take_step(model, make_batch())
    replace(model, path, nn.Sequential)
    model.get_submodule(path).register_forward_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    assert take_step(model, make_batch())[0] == pytest.approx(expected, rel=1e-4)
    assert any(calls)


def dilate(conv):
    conv.dilation = conv.padding = (2, 2)
    return conv


class Doubling(nn.Module):
    """A wrapper that passes attributes on, and changes the result."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        inner = super().__getattr__("inner")
        return inner if name == "inner" else getattr(inner, name)

    def forward(self, features):
        return [2 * level for level in self.inner(features)]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("rpn.head.objectness", LoRA, "rpn.head.objectness.update.*Merge adapters"),
        ("roi_heads.box.classes", lambda own: nn.Sequential(own, nn.ReLU()), "is not linear"),
        ("neck", nn.Sequential, "no longer describe these weights: neck.laterals"),
        ("rpn.head.convs.0", dilate, "no longer compute what they were built to: rpn.head.convs.0"),
        ("backbone.body.act1", lambda own: nn.GELU(), "built to: backbone.body.act1"),
        ("neck", Doubling, "built to: neck"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused(path, change, words, tmp_path):
    replace(model := build(), path, change)
    with pytest.raises(InputError, match=words):
        detkit.save(model, tmp_path / "model.pt", NAMES)
    assert not list(tmp_path.iterdir())


def test_a_wrapper_can_be_taken_off_again(tmp_path):
    model = copy.deepcopy(build())
    replace(model, "neck", nn.Sequential)
    model.neck = model.neck[0]
    assert_saved_as_it_predicts(model, model, tmp_path)


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("rpn.anchor_generator", "ratios", "does not wrap the built one"),
        ("rpn", "ratios", "does not wrap the built one"),
        ("rpn", lambda own: own.head, "does not wrap the built one"),
        ("rpn", nn.Sequential, "must pass on the built part's attributes"),
        ("rpn", lambda own: None, "a NoneType is not a module"),
        (
            "roi_heads.box.classes",
            lambda own: nn.Linear(16, 9),
            r"gives \[2, 9\] in place of \[2, 4\]",
        ),
        ("roi_heads.box.classes", lambda own: nn.Linear(5, 4), r"fails on an input of \[2, 16\]"),
    ],
)
def test_a_swap_that_cannot_fit_is_refused(path, change, words):
    if change == "ratios":  # as many as before, so that only the checkpoint would be wrong
        other = build(**{"model.anchors.aspect_ratios": [0.2, 1, 5]}).get_submodule(path)
        change = lambda own: other  # noqa: E731
    with pytest.raises(AttributeError, match=f"cannot be replaced: .*{words}"):
        replace(build(), path, change)


def test_a_swap_inside_a_container_is_refused():
    model, other = build(**{"model.cascade.enabled": True}), build(**{"model.mask_head.convs": 2})
    with pytest.raises(AttributeError, match="mask cannot be replaced"):
        model.roi_heads.branches["mask"] = other.roi_heads.branches["mask"]
    with pytest.raises(AttributeError, match="1 cannot be replaced"):
        model.roi_heads.box.stages[1] = other.roi_heads.box


@pytest.mark.parametrize("names", [["a", "b"], ["a", "a", "b"], "abc", ["background", *NAMES]])
def test_the_names_must_fit_the_model(names, tmp_path):
    with pytest.raises(InputError, match="has 3 classes without the background"):
        detkit.save(build(), tmp_path / "model.pt", names)


def test_only_a_built_model_can_be_saved(tmp_path):
    with pytest.raises(InputError, match=r"from detkit\.build_model"):
        detkit.save(nn.Linear(2, 2), tmp_path / "model.pt", NAMES)
