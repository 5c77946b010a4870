import copy
import random
import re

import pytest
import torch
from torch import nn

import detkit
from detkit.errors import InputError
from tests.models.cases import SMALL, make_batch, make_model, take_step


@pytest.mark.parametrize(
    ("anchors", "counts"),
    [
        ({"aspect_ratios": [0.1, 0.2, 1, 10]}, (4,) * 5),
        ({"aspect_ratios": [0.1, 0.2, 1, 5, 10]}, (5,) * 5),
        ({"sizes": [[8, 12], [16, 24], [32, 48], [64, 96], [128, 192]]}, (6,) * 5),
        ({"sizes": [[8, 12, 16], [32], [64, 96], [128], [256]]}, (9, 3, 6, 3, 3)),
        ({"aspect_ratios": [[1], [0.5, 2], [1], [0.2, 1, 5], [1]]}, (1, 2, 1, 3, 1)),
    ],
)
def test_any_anchors_train(anchors, counts):
    model = make_model({f"model.anchors.{key}": value for key, value in anchors.items()})
    assert model.rpn.anchor_generator.counts == counts
    assert len(model.rpn.head.convs) == 1
    batch, optimizer = make_batch(), torch.optim.Adam(model.rpn.parameters(), 0.01)
    history = []
    for _ in range(6):
        losses, _ = take_step(model, batch)
        history.append(losses["loss_rpn_objectness"] + losses["loss_rpn_box"])
        optimizer.step()
    assert history[-1] < history[0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.anchors.aspect_ratios", []),
        ("model.anchors.aspect_ratios", [0, 1]),
        ("model.anchors.aspect_ratios", [-1, 1]),
        ("model.anchors.aspect_ratios", [float("nan")]),
        ("model.anchors.aspect_ratios", [[1], [1]]),
        ("model.anchors.sizes", []),
        ("model.anchors.sizes", [[32], [], [128], [256], [512]]),
        ("model.anchors.sizes", [[0], [64], [128], [256], [512]]),
        ("model.anchors.sizes", [[-32], [64], [128], [256], [512]]),
        ("model.anchors.sizes", [[32], [64], [128]]),
        ("model.anchors.sizes", [32, 64, 128, 256, 512]),
        ("model.backbone.name", "resnett50"),
        ("model.backbone.name", "resnet18.no_such_weights"),
        ("model.fpn.channels", 0),
        ("model.box_head.norm", "layer_of_cake"),
        ("model.box_head.num_classes", 3),
    ],
)
def test_a_refusal_names_the_key(key, value):
    with pytest.raises(InputError, match=re.escape(key)):
        detkit.build_model("quickstart", SMALL | {key: value}, num_classes=3)


def test_a_model_needs_a_class():
    with pytest.raises(InputError, match="num_classes is 0"):
        make_model(classes=0)


@pytest.mark.parametrize(
    "part",
    [
        "rpn",
        "backbone",
        "rpn.anchor_generator",
        "rpn.anchor_generator.sizes",
        "rpn.anchor_generator.aspect_ratios",
        "rpn.head",
        "rpn.head.objectness",
        "roi_heads.box",
        "roi_heads.box_predictor",
        "roi_heads.box.classes",
    ],
)
def test_replacing_a_part_is_refused(part):
    owner, _, name = part.rpartition(".")
    model = copy.deepcopy(make_model())
    with pytest.raises(AttributeError, match=rf"(?s){name} cannot be replaced.*build_model"):
        setattr(model.get_submodule(owner), name, nn.Identity())


def random_config(rng):
    def some(values):
        return rng.sample(values, rng.randint(1, 3))

    ratios = [some([0.1, 0.5, 1, 2, 10]) for _ in range(5)]
    norms, flags = ["none", "frozen", "batch"], [False, True]
    choices = {
        "backbone.norm": ["frozen", "batch"],
        "backbone.frozen_stages": range(6),
        "fpn.channels": [1, 5, 16],
        "fpn.norm": norms,
        "anchors.sizes": [[some([2, 9, 20, 45, 300]) for _ in range(5)]],
        "anchors.aspect_ratios": [ratios, ratios[0]],
        "anchors.rounded": flags,
        "anchors.spacing": ["stride", "fitted"],
        "anchors.order": ["by_size", "by_ratio"],
        "rpn.convs": [1, 2, 3],
        "rpn.samples": [1, 7, 64],
        "rpn.positive_fraction": [0.01, 0.5, 1],
        "rpn.box_loss_beta": [0, 0.1],
        "rpn.min_size": [0, 8],
        "rpn.train_proposals": [1, 40],
        "rpn.test_proposals": [1, 40],
        "roi_align.aligned": flags,
        "roi_align.sampling_ratio": [0, 1, 2],
        "box_head.pool_size": [1, 3, 7],
        "box_head.convs": [0, 2],
        "box_head.norm": norms,
        "box_head.fc_layers": [1, 3],
        "box_head.samples": [1, 9, 100],
        "box_head.positive_fraction": [0.01, 0.25, 1],
        "mask_head.enabled": flags,
        "mask_head.pool_size": [1, 6, 14],
        "mask_head.convs": [0, 2],
        "mask_head.norm": norms,
        "detections.score_threshold": [0, 0.05, 0.9],
        "detections.limit": [1, 200],
    }
    return {f"model.{key}": rng.choice(values) for key, values in choices.items()}


@pytest.mark.parametrize("seed", range(24))
def test_a_random_valid_config_takes_a_step_and_predicts(seed):
    rng = random.Random(seed)
    config, classes = random_config(rng), rng.choice([1, 2, 30])
    model = make_model(config, classes)
    size = rng.randint(69, 100), rng.randint(69, 100)
    images, targets = make_batch([rng.randint(0, 4), rng.randint(0, 4)], size, classes)
    losses, _ = take_step(model, (images, targets))
    assert ("loss_mask" in losses) == config["model.mask_head.enabled"]

    with torch.no_grad():
        found = model.eval().predict(images)
    assert found.boxes.shape == (2, config["model.detections.limit"], 4)
    assert (found.scores[found.valid] > config["model.detections.score_threshold"]).all()
    assert (found.scores.diff() <= 0).all() and (found.labels < classes).all()
    assert (found.boxes >= 0).all() and (
        found.boxes[..., 2:] <= images.sizes.flip(1)[:, None]
    ).all()
    assert not found.boxes[~found.valid].any()


@pytest.mark.parametrize("kind", ["mask", "faster"])
@pytest.mark.parametrize("schedule", ["1x", "3x"])
def test_the_coco_presets_build_the_standard_model(kind, schedule):
    with torch.device("meta"):
        model = detkit.build_model(
            f"{kind}_rcnn_r50_fpn_{schedule}", {"model.backbone.pretrained": False}, num_classes=90
        )
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
    count = sum(p.numel() for p in model.parameters()) - sum(2 * m.num_features for m in norms)
    # torchvision's counts, less its box and mask rows for the background.
    assert count == {"faster": 41_755_286 - 4 * 1025, "mask": 44_401_393 - 4 * 1025 - 257}[kind]
