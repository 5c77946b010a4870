"""What the jobs share: the device, the data, and the way to report figures."""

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
    print(f"\n{RESULT}{json.dumps(figures)}", flush=True)


def require(holds: object, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def require_whole_graphs(most: int) -> None:
    counters = torch._dynamo.utils.counters
    graphs = counters["stats"]["unique_graphs"]
    report(graphs=graphs)
    require(1 <= graphs <= most and not counters["graph_break"], "the step is not one graph")
    for fault in ("cudagraph_skips", "cudagraph_partitions"):
        require(not counters["inductor"][fault], f"the step is not one CUDA graph: {fault}")


def wait_for_turn() -> None:
    print(f"\n{READY}", flush=True)
    sys.stdin.readline()


def real_or_drawn(name: str, size: tuple[int, int]) -> Path:
    """The real set `name` if the kit or DETKIT_REAL_DATA has it, or else shapes of that size."""
    for folder in (str(KIT), os.environ.get("DETKIT_REAL_DATA") or str(KIT)):
        if (root := Path(folder, "data", name)).is_dir():
            return root
    return generate_shapes(WORK / "shapes", 50, 10, size)


def backbone() -> dict[str, Any]:
    """The keys for a pretrained ResNet-18: from the kit, or without one by download."""
    weights = KIT / f"{BACKBONE}.safetensors"
    pretrained = str(weights) if weights.exists() else True
    return {"model.backbone.name": BACKBONE, "model.backbone.pretrained": pretrained}


def logged_steps(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
