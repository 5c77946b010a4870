"""Cascade, keypoints, GIoU, GroupNorm and class-agnostic outputs, at the level of the model."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints as baseline_keypoints
from torchvision.models.detection.roi_heads import keypointrcnn_loss
from torchvision.ops import box_iou, generalized_box_iou_loss

from detkit.errors import InputError
from detkit.models.roi_heads import cascade, keypoint_head
from detkit.models.roi_heads.heatmaps import heatmaps_to_keypoints
from detkit.models.targets.box_coder import BoxCoder
from detkit.structures import Foreground
from tests.models.cases import LIVE_NORMS, make_batch, make_model, make_settings, take_step

CASCADE = {"model.cascade.enabled": True}
KEYPOINTS = {
    "model.keypoint_head.enabled": True,
    "model.keypoint_head.convs": 1,
    "model.keypoint_head.channels": 8,
    "model.keypoint_head.names": ["a", "b", "c"],
}
VARIANTS = {
    "cascade": CASCADE | LIVE_NORMS,
    "keypoints": KEYPOINTS | {"model.keypoint_head.norm": "batch"},
    "giou": {"model.rpn.box_loss": "giou", "model.box_head.box_loss": "giou"},
    "group": {key: "group" if value == "batch" else value for key, value in LIVE_NORMS.items()},
    "agnostic": {"model.box_head.class_agnostic": True, "model.mask_head.class_agnostic": True},
    "synced": LIVE_NORMS | {"model.sync_batch_norm": True, "model.backbone.norm": "batch"},
}


def with_points(*arguments, **options):
    """Return a batch with keypoints, of which some lie outside their box or are not labelled."""
    images, targets = make_batch(*arguments, **options)
    draws = torch.rand(*targets.valid.shape, 3, 3, generator=torch.Generator().manual_seed(2))
    start, end = targets.boxes[:, :, None].split(2, dim=3)
    positions = start + (end - start) * (1.2 * draws[..., :2] - 0.1)
    return images, targets._replace(keypoints=torch.cat([positions, draws[..., 2:] > 0.25], dim=3))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_steps_with_and_without_objects_and_predicts(variant):
    model = make_model(VARIANTS[variant])
    losses, _ = take_step(model, with_points())
    assert losses.keys() == take_step(model, with_points([0, 0]))[0].keys()
    assert min(losses.values()) > 0
    found = model.eval().predict(with_points()[0])
    assert found.valid.any() and all(f.isfinite().all() for f in found if f is not None)


@pytest.mark.parametrize("variant", ["cascade", "keypoints", "giou"])
def test_padded_objects_may_hold_anything(variant):
    model, (images, targets) = make_model(VARIANTS[variant]), with_points(rows=5)
    before = copy.deepcopy(take_step(model, (images, targets)))
    targets.boxes[~targets.valid] = targets.keypoints[~targets.valid] = float("nan")
    targets.labels[~targets.valid] = 999
    torch.testing.assert_close(take_step(model, (images, targets)), before, rtol=0, atol=0)


def test_each_stage_matches_the_boxes_of_the_one_before_at_its_own_iou(monkeypatch):
    model, (images, targets) = make_model(CASCADE | {"model.box_head.samples": 64}), make_batch()
    seen, roi_losses = [], cascade.BoxHead.roi_losses

    def record(stage, features, rois, targets):
        seen.append(rois)
        return roi_losses(stage, features, rois, targets)

    monkeypatch.setattr(cascade.BoxHead, "roi_losses", record)
    for stage in model.roi_heads.box.stages:
        stage.deltas.weight.data.zero_()
        stage.deltas.bias.data[0] = 2  # a fifth of the width to the right, then a tenth
    model.losses(images, targets)
    first = seen[0].boxes[0, 0]
    assert seen[1].boxes[0, 0, 0].item() == pytest.approx(first[0] + (first[2] - first[0]) / 5)
    assert seen[2].boxes[0, 0, 0].item() == pytest.approx(first[0] + (first[2] - first[0]) * 0.3)
    for rois, iou in zip(seen, (0.5, 0.6, 0.7), strict=True):
        best = box_iou(rois.boxes[0], targets.boxes[0]).amax(1)
        assert rois.positive[0].equal((best >= iou) & rois.valid[0])
    assert seen[1].positive.any() and seen[2].positive.sum() < seen[0].positive.sum()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_cascade_sends_a_third_of_its_gradient_to_the_features(is_shared, monkeypatch):
    monkeypatch.setattr("detkit.models.rcnn.has_kernels", lambda level: is_shared)
    model = make_model(CASCADE | {"model.mask_head.enabled": False})
    monkeypatch.setattr(model.rpn, "losses", lambda *_: {})
    scaled = gradients(model)
    monkeypatch.setattr(cascade._ScaleGradient, "apply", lambda x, factor: x)
    monkeypatch.setattr(cascade.SharedPyramid, "with_gradient_scale", lambda own, factor: own)
    whole = gradients(model)
    torch.testing.assert_close([3 * scaled[0], scaled[1]], list(whole))
    assert whole[0].any()


def gradients(model):
    """Return the gradients of a layer before the box heads, and of one inside them."""
    torch.manual_seed(0)
    layers = [model.neck.outputs[0], model.roi_heads.box.stages[1].fcs[0]]
    loss = sum(model.losses(*make_batch()).values())
    return torch.autograd.grad(loss, [layer.weight for layer in layers])


def test_the_giou_loss_is_torchvisions():
    torch.manual_seed(0)
    references, boxes = (torch.rand(2, 50, 2, 2) * 30 + 1).cumsum(2).flatten(2)
    deltas, positive = torch.randn(50, 4, requires_grad=True), torch.rand(50) < 0.7
    coder = BoxCoder(10, 5, loss_kind="giou", loss_weight=2)
    found = coder.decode(deltas, references)
    theirs = 2 * generalized_box_iou_loss(found[positive], boxes[positive], "sum")
    ours = coder.loss(deltas, references, boxes, positive)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, deltas)) for x in (ours, theirs)))


def test_class_agnostic_outputs_do_not_grow_with_the_classes():
    heads = make_model(VARIANTS["agnostic"], classes=7).roi_heads
    assert (heads.box.deltas.out_features, heads.branches["mask"].classes.out_features) == (4, 1)


@pytest.mark.parametrize("packed", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_the_keypoint_loss_is_torchvisions(packed, monkeypatch):
    model, (images, targets) = make_model(KEYPOINTS), with_points()
    head, features = model.roi_heads.branches["keypoint"], model.features(images)
    head.points.weight.data *= 100
    if not packed:
        monkeypatch.setattr(keypoint_head, "pack_rows", lambda valid: torch.arange(valid.numel()))
    objects = torch.arange(3).expand(2, -1)
    ours = head.losses(features, Foreground(targets.boxes, objects, targets.valid), targets)
    logits = head(features, targets.boxes, targets.valid.flatten().nonzero()[:, 0])
    per_image = [
        [field[image][targets.valid[image]] for image in range(2)]
        for field in (targets.boxes, targets.keypoints, objects)
    ]
    torch.testing.assert_close(ours["loss_keypoint"], keypointrcnn_loss(logits, *per_image))


def test_the_search_finds_the_peaks_of_fully_upsampled_heatmaps():
    """Noise has many peaks of nearly one height, which makes it the hardest case."""
    torch.manual_seed(0)
    logits = F.interpolate(torch.randn(40, 17, 28, 28), scale_factor=2.0, mode="bilinear")
    sides = (torch.rand(40, 2) * 8.2 - 1).exp()  # from under a pixel to 1,333
    boxes = torch.cat([torch.full((40, 2), 3.3), sides + 3.3], dim=1)
    ours, (theirs, heights) = (
        heatmaps_to_keypoints(logits, boxes),
        baseline_keypoints(logits, boxes),
    )
    is_same = (ours[..., :2] - theirs[..., :2]).abs().amax(2) < 1e-3
    print(f"{is_same.sum()} of {is_same.numel()} peaks are the same")
    assert is_same.float().mean() > 0.998
    expected = (heights - logits.flatten(2).logsumexp(2)).exp()
    torch.testing.assert_close(ours[..., 2][is_same], expected[is_same], rtol=1e-3, atol=0)
    assert heatmaps_to_keypoints(logits[:0], boxes[:0]).shape == (0, 17, 3)


def test_a_class_gets_only_its_own_points():
    by_class = {"model.keypoint_head.by_class": [["a", "c"], ["b"]]}
    found = make_model(KEYPOINTS | by_class, classes=2).eval().predict(make_batch()[0])
    shown = torch.tensor([[True, False, True], [False, True, False]])[found.labels]
    assert found.keypoints.any(3).equal(shown & found.valid[:, :, None]) and found.valid.any()
    with pytest.raises(InputError, match="2 lists for 3 classes"):
        make_model(KEYPOINTS | by_class)


def test_targets_without_keypoints_are_refused():
    with pytest.raises(ValueError, match=r"targets\.keypoints` of \[B, G, 3, 3\]"):
        make_model(KEYPOINTS).losses(*make_batch())


def test_left_and_right_are_read_from_the_names():
    names = ["Leg", "LKnee", "RKnee", "paw_l_2", "paw_r_2", "rightEye", "leftEye", "left horn"]
    head = make_settings({"model.keypoint_head.names": names}).model.keypoint_head
    assert head.flip_indices == [0, 2, 1, 4, 3, 6, 5, 7]
    own = make_settings(KEYPOINTS | {"model.keypoint_head.flip_pairs": [["c", "a"]]})
    assert own.model.keypoint_head.flip_indices == [2, 1, 0]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("names", ["a", "a"], "names has 'a' twice"),
        ("flip_pairs", [["a", "b"], ["b", "c"]], "flip_pairs has 'b' twice"),
        ("edges", [["a", "x"]], "edges has 'x'"),
        ("sigmas", [0.1, 0.2], "2 sigmas do not fit 3 points"),
    ],
)
def test_a_skeleton_that_contradicts_itself_is_refused(key, value, words):
    with pytest.raises(InputError, match=words):
        make_settings(KEYPOINTS | {f"model.keypoint_head.{key}": value})
