"""The `train` and `infer` suites: Mask R-CNN's step from pixels, and prediction from a file."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torchvision.io import decode_image

from detkit.benchmark.baselines import Baseline, make_baselines
from detkit.benchmark.batches import OBJECTS_PER_IMAGE, baseline_step, random_images, random_targets
from detkit.benchmark.model_pair import ModelPair, make_model_pair
from detkit.benchmark.timing import Case, Work, compare, matmul_gflops, peak_bytes
from detkit.config import schema
from detkit.config.schema import Settings
from detkit.data.pipeline.loader import MicroBatch
from detkit.images.decoding import read_image
from detkit.inference.results import make_prediction
from detkit.inference.runners import ModelRunner
from detkit.structures import Category, Images, Targets
from detkit.training.step import TrainStep
from detkit.utils.devices import autocast, choose_dtype

_MODELS = {"r18": ("resnet18", (384, 512)), "r50": ("resnet50", (800, 1088))}
_DETECTIONS = 30  # about what a model that is trained on COCO finds in an image


def _prepare(name: str, settings: Settings, device: torch.device) -> tuple[ModelPair, Images]:
    """Return the model pair, and a batch on which the two agree."""
    backbone, size = _MODELS[name]
    overrides = {
        "train.precision": settings.train.precision,
        "train.compile": settings.train.compile,
    }
    pair = make_model_pair(backbone, size[0], overrides)
    images = random_images(2, size)
    first = Images(images.pixels[:1], images.sizes[:1]).to(device)
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    with torch.no_grad():
        ours = pair.ours.to(device).predict(first)
        (theirs,) = pair.theirs.to(device)([first.pixels[0].contiguous() / 255])
    torch.backends.cudnn.allow_tf32 = tf32
    gaps = (theirs["boxes"][:, None] - ours.boxes[0]).abs().amax(2)
    near = (gaps < 0.1) & ((theirs["scores"][:, None] - ours.scores[0]).abs() < 1e-3)
    if not (agreement := near.any(1).float().mean()) >= 0.95:
        raise AssertionError(f"only {agreement:.0%} of the {name} models' detections agree")
    return pair, images


def _add_costs(
    case: Case, ours: Work, theirs: Work, device: torch.device, dtype: torch.dtype
) -> Case:
    """Add peak memory and FLOP figures to `case`.

    `matmul_share` counts the baseline's FLOPs, so it can exceed 1 when detkit does fewer.
    """
    with FlopCounterMode(display=False) as counter:
        theirs()
    gflop = counter.get_total_flops() / 1e9
    return case | {
        "peak_bytes": peak_bytes(ours, device),
        "peer_peak_bytes": peak_bytes(theirs, device),
        "peer_gflop": gflop,
        "matmul_share": gflop / case["seconds"] / matmul_gflops(device, dtype),
    }


def _train_cases(name: str, settings: Settings, device: torch.device) -> Iterator[Case]:
    pair, images = _prepare(name, settings, device)
    targets, foreground = random_targets(pair.ours, images, device)
    dtype, rounds = (
        choose_dtype(settings.train.precision, device),
        3 if device.type == "cpu" else 15,
    )
    train_step = TrainStep(pair.ours.train(), pair.settings, device)

    # With lr=0 the weights stay the same, and so does the work.
    def step(batch_targets: Targets = targets) -> None:
        train_step([MicroBatch(images, batch_targets, seed=0)], lr=0)

    baselines = make_baselines(pair.theirs, dtype, device, settings.compile_baseline)
    steps = {
        peer: baseline_step(own.model, images, targets, own.dtype, device)
        for peer, own in baselines.items()
    }
    case = compare(f"train_step_{name}", step, steps, device, rounds)
    case = _add_costs(case, step, steps["torchvision"], device, dtype)
    yield case | {"foreground_rois": foreground}

    if name == "r18":
        # With the foreground capped below what either batch has, only the objects differ.
        cap = {
            "model.box_head.positive_fraction": 16 / 512,
            "train.precision": settings.train.precision,
        }
        train_step = TrainStep(
            make_model_pair("resnet18", 384, cap).ours.to(device).train(), pair.settings, device
        )
        many = Targets._make(None if f is None else f.repeat_interleave(10, 1) for f in targets)
        many = many._replace(
            boxes=many.boxes * torch.linspace(1, 0.5, 10).repeat(OBJECTS_PER_IMAGE)[:, None]
        )
        few = {"detkit, a tenth of the objects": step}
        case = compare("train_step_r18_crowded", lambda: step(many), few, device, rounds)
        yield case | {
            "peak_bytes": peak_bytes(lambda: step(many), device),
            "peer_peak_bytes": peak_bytes(step, device),
        }


def _infer_case(name: str, settings: Settings, device: torch.device, photo: Path) -> Case:
    pair, images = _prepare(name, settings, device)
    Image.fromarray(images.pixels[0].permute(1, 2, 0).numpy()).save(photo, quality=90)
    runner = ModelRunner(pair.ours, pair.settings, device)
    limited = schema.update(pair.settings, {"model.detections.limit": _DETECTIONS})
    pair.ours.roi_heads.settings = limited.model.detections
    classes = [Category(id, str(id)) for id in range(90)]
    pair.theirs.roi_heads.detections_per_img = _DETECTIONS

    def ours() -> list[Tensor]:
        image = read_image(photo, pair.settings.preprocess)
        return list(make_prediction(runner(image), classes, image.size[::-1]).masks or [])

    @torch.no_grad()
    def theirs(baseline: Baseline) -> Tensor:
        pixels = decode_image(str(photo)).to(device) / 255
        with autocast(device, baseline.dtype):
            return (baseline.model([pixels])[0]["masks"] >= 0.5).cpu()

    baselines = make_baselines(pair.theirs, torch.float32, device, settings.compile_baseline)
    works: dict[str, Work] = {
        peer: functools.partial(theirs, own) for peer, own in baselines.items()
    }
    case = compare(f"infer_{name}", ours, works, device, 9)
    case = _add_costs(case, ours, works["torchvision"], device, torch.float32)
    return case | {"detections": len(ours())}


def run_train(settings: Settings, device: torch.device) -> Iterator[Case]:
    """Time a training step of each model against torchvision's."""
    for name in _MODELS:
        yield from _train_cases(name, settings, device)


def run_infer(settings: Settings, device: torch.device) -> Iterator[Case]:
    """Time a prediction of each model against torchvision's."""
    with tempfile.TemporaryDirectory() as folder:
        for name in _MODELS:
            yield _infer_case(name, settings, device, Path(folder, "photo.jpg"))
