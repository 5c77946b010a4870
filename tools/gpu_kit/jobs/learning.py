"""The jobs that train: each model must learn, and its checkpoint must evaluate and predict."""

import contextlib
import json
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import detkit
from detkit.cli import main
from detkit.data.pipeline.padding import MAX_CANVASES
from detkit.data.synthetic import generate_shapes
from gpu_kit.jobs.common import (
    DEVICE,
    IS_GPU,
    WORK,
    backbone,
    logged_steps,
    real_or_synthetic,
    report,
    require,
    require_whole_graphs,
)

MIN_AP = 0.65  # of boxes and of masks, after `_STEPS`
_STEPS = 400
_AP_TOLERANCE = 0.03  # between two precisions, on a few validation images

_VARIANTS: dict[str, dict[str, Any]] = {
    "Faster R-CNN": {"model.mask_head.enabled": False},
    "Cascade Mask R-CNN": {"model.cascade.enabled": True, "train.precision": "bf16"},
    "Keypoint R-CNN": {"model.keypoint_head.enabled": True, "model.keypoint_head.flip_pairs": []},
    "C4": {"model.fpn.enabled": False, "model.mask_head.enabled": False},
    "BatchNorm, SGD, EMA and accumulation": {
        "model.fpn.norm": "batch",
        "model.mask_head.norm": "batch",
        "optim.name": "sgd",
        "optim.lr": 0.01,
        "train.ema": 0.9,
        "train.accumulate": 2,
    },
    "ViT with gradient checkpointing": {
        "model.backbone.name": "vit_tiny_patch16_224",
        "model.backbone.attention_window": 4,
        "model.backbone.gradient_checkpointing": True,
        "model.fpn.norm": "layer",
    },
    "crops, copy-paste and tiles": {"data.crop_size": 96, "augment.copy_paste": 0.5},
    "a foundation model, fine masks, Muon and Soft-NMS": {
        "model.foundation.enabled": True,
        "model.foundation.pretrained": False,
        "model.mask_head.detail": True,
        "model.detections.soft_nms": True,
        "optim.name": "muon",
    },
    "fp32": {"train.precision": "fp32"},
}


def _keys(root: Path, name: str, steps: int) -> dict[str, Any]:
    run = {"train.max_steps": steps, "train.validations": 1, "data.workers": int(IS_GPU)}
    return run | {"data.root": str(root), "device": str(DEVICE), "output_dir": WORK / name}


def _ap(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {f"{task}_AP": values["AP"] for task, values in metrics.items()}


def fine_tune(precision: str, overrides: Mapping[str, Any] | None = None) -> None:
    """Run `finetune_lite` in `precision`, and require a box and a mask AP of `MIN_AP`."""
    root = real_or_synthetic("nuts", (192, 256))
    keys = _keys(root, "run", _STEPS) | backbone() | {"train.precision": precision}
    keys["auto.prefer"] = "speed"  # the kit has no room for DINOv2's weights
    run = detkit.train("finetune_lite", {**keys, **(overrides or {})})
    log, reached = logged_steps(run.output_dir), _ap(run.metrics)
    skipped = sum(step["grad_norm"] is None for step in log)
    dropped = sum(step.get("foreground_rois_dropped", 0) for step in log)
    report(data=root.name, **reached, least=MIN_AP, skipped_steps=skipped, dropped_rois=dropped)
    require(min(reached["bbox_AP"], reached["segm_AP"]) >= MIN_AP, "the AP is too low")


def compiled_fine_tune() -> None:
    """Fine-tune compiled, with what could break a CUDA graph.

    That is two canvases, gradient accumulation, and validation between steps.
    """
    overrides = {"train.compile": True, "train.batch_size": 4, "train.accumulate": 2}
    overrides |= {"augment.quarter_turn": 0.5, "model.cascade.enabled": False}  # type: ignore[dict-item]
    fine_tune("auto", overrides | {"train.validations": 2, "train.ema": 0.9})
    require_whole_graphs(max_graphs=MAX_CANVASES)


class _Stop(detkit.Hook):
    def on_step(self, record: Mapping[str, Any]) -> None:
        if record["step"] == 40:
            signal.raise_signal(signal.SIGTERM)


def life_cycle() -> None:
    """Stop and resume a run, then check that the device and the CPU score its checkpoint alike."""
    root, steps = generate_shapes(WORK / "shapes", 64, 40, (96, 128)), 200
    keys = _keys(root, "run", steps) | backbone() | {"preprocess.short_side": 96}
    with contextlib.suppress(KeyboardInterrupt):
        detkit.train("quickstart", keys, hooks=[_Stop()])
    require(len(logged_steps(WORK / "run")) == 40, "the run did not stop")
    run = detkit.train("quickstart", keys | {"resume": True})
    require(
        [s["step"] for s in logged_steps(run.output_dir)] == [*range(1, steps + 1)],
        "steps are lost",
    )

    scores = {"validation": _ap(run.metrics)}
    for device in {str(DEVICE), "cpu"}:
        where = {"data.root": root, "device": device, "output_dir": WORK / f"eval-{device}"}
        scores[device] = _ap(detkit.evaluate(run.best_checkpoint, where))
    for name, aps in scores.items():
        report(scored_in=name, **aps)
    figures = np.array([list(aps.values()) for aps in scores.values()])
    require(figures.min() > 0.3, "the resumed run has not learnt")
    require(np.ptp(figures, axis=0).max() < _AP_TOLERANCE, "the figures disagree")

    arguments = [
        f"checkpoint={run.best_checkpoint}",
        f"input={root}/images/val_00*",
        f"device={DEVICE}",
    ]
    require(main(["predict", *arguments, f"output_dir={WORK / 'predict'}"]) == 0, "predict failed")
    rows = (WORK / "predict/predictions.csv").read_text("utf-8").count("\n") - 1
    require(rows > 0, "predict found nothing")


def variants(first: str, stride: str) -> None:
    """Train every `stride`-th model variant from `first` briefly, and predict with each."""
    root = _with_keypoints(generate_shapes(WORK / "shapes", 32, 4))
    for name, overrides in list(_VARIANTS.items())[int(first) :: int(stride)]:
        # On a GPU, long enough for the row budget to shrink.
        run = detkit.train("quickstart", _keys(root, name, 60 if IS_GPU else 16) | overrides)
        losses = [step["loss"] for step in logged_steps(run.output_dir)]
        require(None not in losses, f"{name}: a loss is not finite")
        before, after = float(np.mean(losses[:3])), float(np.mean(losses[-3:]))
        found = detkit.Predictor(run.best_checkpoint, 0, device=DEVICE)(root / "images/val_001.jpg")
        report(variant=name, first_loss=before, last_loss=after, detections=len(found))
        require(after < before, f"{name}: the loss did not fall")
        require(len(found) and found.boxes.isfinite().all(), f"{name}: no finite detections")


def _with_keypoints(root: Path) -> Path:
    for path in root.glob("*.json"):
        content = json.loads(path.read_text())
        for category in content["categories"]:
            category["keypoints"] = ["centre"]
        for annotation in content["annotations"]:
            x, y, width, height = annotation["bbox"]
            annotation["keypoints"] = [x + width / 2, y + height / 2, 2]
        path.write_text(json.dumps(content))
    return root
