"""The file layouts of other frameworks that are imported, and the files that are refused."""

import argparse
import collections
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

import detkit
from detkit.checkpoint.convert.coco_classes import COCO_CLASSES
from detkit.checkpoint.convert.importer import import_content
from detkit.checkpoint.reading import read_checkpoint
from detkit.checkpoint.restore import prediction_settings, restore_model
from detkit.checkpoint.unpickling import as_tensor, load_content
from detkit.errors import InputError
from detkit.structures import Category
from tests.checkpoint import peers


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.pth").touch()
    return tmp_path / "model.pth"


@pytest.fixture
def plain(state, path):
    return import_content(state, path, None)


def same_weights(first, second):
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def old_name(key):
    key = re.sub(r"(_blocks\.\d)\.0", r"\1", key).replace("head.conv.0.0", "head.conv")
    return re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", key)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": state, "epoch": 3},
        lambda state: {"model_state_dict": state},
        lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}},
        lambda state: {f"module.{k}": v for k, v in state.items()},
        lambda state: {"model": {f"_orig_mod.module.{k}": v for k, v in state.items()}},
        lambda state: {old_name(k): v for k, v in state.items()},
    ],
    ids=["model", "model_state_dict", "lightning", "ddp", "compiled", "old names"],
)
def test_torchvisions_spellings(state, plain, path, wrap):
    imported = import_content(wrap(state), path, None)
    assert same_weights(imported.weights, plain.weights) and imported.settings == plain.settings


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_of_torchvisions_reference_scripts(state, plain, path, is_zip):
    content = {
        "model": state,
        "lr_scheduler": {"milestones": collections.Counter([16, 22])},
        "args": argparse.Namespace(lr=0.02, output_dir=Path("out")),
        "best": np.float64(0.3),
        "history": np.arange(3.0),
    }
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    assert same_weights(read_checkpoint(path).weights, plain.weights)


def test_torchvisions_labels_stay_the_category_ids(plain, state):
    assert plain.classes == [Category(id, f"class {id}") for id in (1, 2, 3)]
    theirs = state["roi_heads.box_predictor.cls_score.bias"]
    assert plain.weights["roi_heads.box.classes.bias"].equal(theirs[[1, 2, 3, 0]])


def test_the_assumptions_are_printed(state, path, messages):
    import_content(state, path, None)
    for words in ("torchvision's Mask R-CNN with resnet18", "model.anchors.sizes=", "class_names="):
        assert words in messages()


def test_91_outputs_are_taken_for_coco(state, path, messages):
    classes = import_content(peers.with_classes(state, 90), path, None).classes
    names = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    assert classes == [
        Category(id, f"class {id}" if name == "N/A" else name)
        for id, name in enumerate(names)
        if id
    ]
    assert "assumed to be COCO's classes" in messages()


def test_80_classes_are_taken_for_coco(state, path):
    classes = import_content(peers.to_detectron2(peers.with_classes(state, 80)), path, None).classes
    assert classes == COCO_CLASSES and classes[-1] == Category(90, "toothbrush")


def test_class_names_can_be_given(state, path):
    torch.save(state, path)
    predictor = detkit.Predictor(path, settings={"class_names": ["fig", "date", 7]})
    assert predictor.classes == [Category(1, "fig"), Category(2, "date"), Category(3, "7")]
    with pytest.raises(InputError, match=r"has 2 names, but .*model\.pth has 3 classes"):
        import_content(state, path, ["a", "b"])
    with pytest.raises(InputError, match="class_names repeats a"):
        import_content(state, path, ["a", "b", "a"])


@pytest.mark.parametrize("form", ["zoo", "trainer"])
def test_detectron2s_files(state, plain, path, form):
    theirs = peers.to_detectron2(state)
    if form == "zoo":
        theirs["proposal_generator.anchor_generator.cell_anchors.0"] = torch.zeros(3, 4)
        arrays = collections.OrderedDict((k, v.numpy()) for k, v in theirs.items())
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "a test"}, protocol=4))
    else:
        torch.save({"model": theirs, "trainer": {"iteration": 9}, "iteration": 9}, path)
    imported = read_checkpoint(path)
    assert same_weights(imported.weights, plain.weights)
    assert imported.settings["preprocess.channel_order"] == "bgr"
    mean = [255 * value for value in imported.settings["preprocess.pixel_mean"]]
    assert mean == pytest.approx([123.675, 116.28, 103.53])
    assert imported.settings["model.roi_align.aligned"]


def test_detectron2s_faster_rcnn_r101_without_running_statistics(path):
    def make():
        backbone = peers.resnet_fpn_backbone(backbone_name="resnet101", weights=None)
        return peers.detection.FasterRCNN(backbone, 3)

    with torch.device("meta"):
        state = peers.to_detectron2(make().state_dict())
    state = {k: torch.zeros(v.shape) for k, v in state.items() if ".running_" not in k}
    state["pixel_std"] = torch.tensor([255.0, 510, 765])[:, None, None]
    imported = import_content({"model": state}, path, None)
    settings = prediction_settings(imported, "file", {})
    assert settings.model.backbone.name == "resnet101" and not settings.model.mask_head.enabled
    assert settings.preprocess.pixel_std == [3, 2, 1]
    body = restore_model(imported, settings, "file").backbone.body
    assert body.layer3[22].bn3.running_var.eq(1).all()
    assert body.layer2[0].conv1.geometry[0] == (2, 2)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_numpy_arrays_are_read_from_any_pickle(path, protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.astype("f4"), grid.astype(">f8"), np.asfortranarray(grid), grid[:0]]
    arrays += [grid.transpose(1, 0, 2), np.array(3.0)]
    path.write_bytes(pickle.dumps([np.array([{}, 1]), *arrays], protocol))
    objects, *loaded = map(as_tensor, load_content(path))
    assert objects is None
    assert [tensor.tolist() for tensor in loaded] == [array.tolist() for array in arrays]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
        lambda content, path: path.write_bytes(pickle.dumps(content, 2)),
        lambda content, path: path.write_bytes(pickle.dumps(content, 5)),
    ],
    ids=["zip", "old torch", "pickle 2", "pickle 5"],
)
@pytest.mark.parametrize("hide", [lambda x: x, lambda x: np.array([x])], ids=["bare", "in array"])
def test_a_pickle_that_would_run_code_is_refused(path, save, hide):
    proof = path.with_name("proof")
    save({"model": {}, "args": argparse.Namespace(extra=hide(Touch(proof)))}, path)
    with pytest.raises(InputError, match=r"model\.pth holds code.*exec"):
        detkit.Predictor(path)
    assert not proof.exists()
    pickle.loads(pickle.dumps(Touch(proof)))
    assert proof.exists()


def test_a_whole_pickled_model_is_refused_with_the_fix(path):
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(InputError, match=r"Linear.*state_dict\(\)"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"conv1.weight": torch.zeros(1)}, r"conv1\.weight.*model\.backbone\.pretrained"),
        ({"epoch": 3}, "holds: epoch"),
        ({}, "holds: nothing"),
        ([1, 2], "holds: list"),
    ],
)
def test_an_unknown_file_is_refused_with_its_keys(path, content, words):
    with pytest.raises(InputError, match=words):
        import_content(content, path, None)


@pytest.mark.parametrize(
    ("added", "removed", "words"),
    [
        ("head.regression_head.weight", "", r"head\.regression_head\.weight is unknown"),
        ("roi_heads.box_predictor.cls_score.weight", "", "one box for each of 7 classes"),
        ("backbone.body.layer1.2.conv1.weight", "", "none of resnet18"),
        ("", "roi_heads.box_head.fc6.weight", r"no weights for roi_heads\.box\.fcs\.0"),
        ("", "rpn.head.bbox_pred.bias", r"rpn\.head\.deltas\.bias is missing"),
        ("roi_heads.box_head.fc7.weight", "", r"fcs\.1\.weight is \[8, 8\], not \[1024, 1024\]"),
    ],
)
def test_a_mismatch_is_refused_with_its_key(state, path, added, removed, words):
    changed = {
        k: v for k, v in (state | {added: torch.zeros(8, 8)}).items() if k not in ("", removed)
    }
    with pytest.raises(InputError, match=rf"model\.pth.*{words}"):
        imported = import_content(changed, path, None)
        restore_model(imported, prediction_settings(imported, path.name, {}), path.name)


def test_group_norm_is_not_taken_for_batch_norm(state, path):
    theirs = peers.to_detectron2(state) | {"backbone.fpn_output2.norm.weight": torch.ones(256)}
    with pytest.raises(InputError, match="is not a BatchNorm"):
        import_content(theirs, path, None)


def test_keys_inferred_from_shapes_cannot_be_set(plain):
    assert (
        prediction_settings(plain, "f", {"model.backbone.norm_eps": 0}).model.backbone.norm_eps == 0
    )
    with pytest.raises(InputError, match=r"model\.fpn\.channels=8 cannot be set"):
        prediction_settings(plain, "f", {"model.fpn.channels": 8})
