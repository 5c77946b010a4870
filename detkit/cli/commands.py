"""The table of commands. Each imports its code only when it runs, so that `--help` is instant."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from detkit.config.compose import Config
    from detkit.config.sweep import Sweep


class Command(NamedTuple):
    """A command's entry points, and the text of its `--help`."""

    run: Callable[["Config", float], object]  # also takes the program's `time.monotonic()` start
    summary: str
    examples: tuple[str, ...]
    sweep: Callable[["Sweep"], object] | None = None  # what `-m` runs


def _train(config: "Config", started: float) -> None:
    from detkit.commands.train import train

    train(config, started=started)


def _eval(config: "Config", started: float) -> None:
    from detkit.commands.evaluate import evaluate

    evaluate(config)


def _train_sweep(sweep: "Sweep") -> None:
    from detkit.commands.sweep import train_sweep

    train_sweep(sweep)


def _eval_sweep(sweep: "Sweep") -> None:
    from detkit.commands.sweep import evaluate_sweep

    evaluate_sweep(sweep)


def _predict(config: "Config", started: float) -> None:
    from detkit.commands.predict import predict

    predict(config)


def _export(config: "Config", started: float) -> None:
    from detkit.commands.export import export

    export(config)


def _check_data(config: "Config", started: float) -> None:
    from detkit.commands.check_data import check_data

    check_data(config)


def _convert(config: "Config", started: float) -> None:
    from detkit.commands.convert import convert

    convert(config)


def _audit(config: "Config", started: float) -> None:
    from detkit.commands.audit import audit

    audit(config)


def _add_masks(config: "Config", started: float) -> None:
    from detkit.commands.add_masks import add_masks

    add_masks(config)


def _benchmark(config: "Config", started: float) -> None:
    from detkit.benchmark.suites import run

    run(config)


def _doctor(config: "Config", started: float) -> None:
    from detkit.commands.doctor import run

    if not run():
        raise SystemExit(1)


COMMANDS = {
    "train": Command(
        _train,
        "Train a model on a labelled data set.",
        (
            "config=finetune_lite data.root=my_data train.max_minutes=5 output_dir=runs/first",
            "config=my_settings.yaml weights=runs/first/best.pt",
            "resume=true output_dir=runs/first",
            "-m config=finetune_lite data.root=my_data optim.lr=1e-3,3e-3 seed=0,1",
        ),
        _train_sweep,
    ),
    "eval": Command(
        _eval,
        "Score a checkpoint or a results file, and explain its errors.",
        (
            "checkpoint=runs/first/best.pt data.root=my_data",
            "predictions=results.json data.val.annotations=val.json",
            "-m checkpoint=runs/first,runs/second data.root=my_data preprocess.short_side=512,800",
        ),
        _eval_sweep,
    ),
    "predict": Command(
        _predict,
        "Find, measure and track objects in images and videos.",
        (
            "checkpoint=runs/first/best.pt input=photos predict.score_threshold=0.7",
            "checkpoint=runs/first/best.pt input=slides predict.formats=[csv,label_images]",
            "checkpoint=runs/first/best.pt input=road.mp4 predict.track=true",
        ),
    ),
    "export": Command(
        _export,
        "Write a model that runs without detkit, and check it against the checkpoint.",
        (
            "checkpoint=runs/first/best.pt format=onnx input=photos",
            "checkpoint=runs/first/best.pt format=aoti export.input_size=[480,640]",
        ),
    ),
    "check_data": Command(
        _check_data,
        "Show a data set's faults and statistics before you train on it.",
        ("data.root=my_data", "data.train.annotations=labels.json config=finetune_lite"),
    ),
    "convert": Command(
        _convert,
        "Write a checked data set as COCO, YOLO or LabelMe.",
        (
            "data.root=my_data output_dir=as_coco",
            "data.root=[first.zip,second] convert.format=yolo output_dir=as_yolo",
            "data.root=my_data convert.fixes=fixes.json output_dir=corrected",
        ),
    ),
    "audit": Command(
        _audit,
        "Rank a data set's suspect labels, on a page where you pick the fixes.",
        ("checkpoint=runs/first/best.pt data.root=my_data",),
    ),
    "add_masks": Command(
        _add_masks,
        "Give each box a mask with SAM 2, in a copy of the data set.",
        ("data.root=my_boxes output_dir=with_masks",),
    ),
    "benchmark": Command(_benchmark, "Time detkit against torchvision.", ("suite=ops",)),
    "doctor": Command(_doctor, "Show versions, devices and which kernels run.", ("",)),
}
