"""The commands. Each imports its job only when it runs, so that `--help` is instant."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from detkit.config.compose import Config


class Command(NamedTuple):
    run: Callable[["Config", float], object]  # takes the time at which the program started
    summary: str
    examples: tuple[str, ...]


def _train(config: "Config", started: float) -> None:
    from detkit.commands.train import train

    train(config, started=started)


def _eval(config: "Config", started: float) -> None:
    from detkit.commands.evaluate import evaluate

    evaluate(config)


def _predict(config: "Config", started: float) -> None:
    from detkit.commands.predict import predict

    predict(config)


def _export(config: "Config", started: float) -> None:
    from detkit.commands.export import export

    export(config)


def _check_data(config: "Config", started: float) -> None:
    from detkit.commands.check_data import check_data

    check_data(config)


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
        "Train a model on a COCO data set.",
        (
            "config=finetune_lite data.root=my_data train.max_minutes=5 output_dir=runs/first",
            "config=my_settings.yaml weights=runs/first/best.pt",
            "resume=true output_dir=runs/first",
        ),
    ),
    "eval": Command(
        _eval,
        "Score a checkpoint or a results file, and explain its errors.",
        (
            "checkpoint=runs/first/best.pt data.root=my_data",
            "predictions=results.json data.val.annotations=val.json",
        ),
    ),
    "predict": Command(
        _predict,
        "Find objects in images; write pictures, a COCO file and a table.",
        ("checkpoint=runs/first/best.pt input=photos predict.score_threshold=0.7",),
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
    "benchmark": Command(_benchmark, "Time detkit against torchvision.", ("suite=ops",)),
    "doctor": Command(_doctor, "Show versions, devices and which kernels run.", ("",)),
}
