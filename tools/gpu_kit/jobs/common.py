"""Helpers shared by the jobs: the device, the data, and the reporting of figures."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from detkit.data.synthetic import generate_shapes
from detkit.utils.devices import choose_device
from gpu_kit import BACKBONE
from gpu_kit.plan import READY, RESULT

KIT, WORK = Path(os.environ["GPU_CHECK_KIT"]), Path(os.environ["GPU_CHECK_WORK"])
IS_GPU = os.environ["GPU_CHECK_DEVICE"] == "cuda"
DEVICE = choose_device("cuda:0" if IS_GPU else "cpu")


def report(**figures: Any) -> None:
    """Print `figures` as a `RESULT` line, which the runner adds to the report."""
    print(f"\n{RESULT}{json.dumps(figures)}", flush=True)


def require(condition: object, message: str) -> None:
    """Fail the job with `message` unless `condition` is true."""
    if not condition:
        raise AssertionError(message)


def require_whole_graphs(max_graphs: int) -> None:
    """Require 1 to `max_graphs` compiled graphs, with no graph break or CUDA graph skip."""
    counters = torch._dynamo.utils.counters
    graphs = counters["stats"]["unique_graphs"]
    report(graphs=graphs)
    require(1 <= graphs <= max_graphs and not counters["graph_break"], "the step is not one graph")
    for counter in ("cudagraph_skips", "cudagraph_partitions"):
        require(not counters["inductor"][counter], f"the step is not one CUDA graph: {counter}")


def wait_for_turn() -> None:
    """Tell the runner that this job is ready, and block until it may start timing."""
    print(f"\n{READY}", flush=True)
    sys.stdin.readline()


def real_or_synthetic(name: str, size: tuple[int, int]) -> Path:
    """Return the data set `name` from the kit or DETKIT_REAL_DATA, or else generate shapes."""
    for folder in (str(KIT), os.environ.get("DETKIT_REAL_DATA") or str(KIT)):
        if (root := Path(folder, "data", name)).is_dir():
            return root
    return generate_shapes(WORK / "shapes", 50, 10, size)


def backbone() -> dict[str, Any]:
    """Return the config keys for a pretrained ResNet-18, from the kit or else downloaded."""
    weights = KIT / f"{BACKBONE}.safetensors"
    pretrained = str(weights) if weights.exists() else True
    return {"model.backbone.name": BACKBONE, "model.backbone.pretrained": pretrained}


def logged_steps(folder: Path) -> list[dict[str, Any]]:
    """Return the records of a run's `log.jsonl`."""
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
