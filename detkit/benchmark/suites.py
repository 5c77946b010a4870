"""The `benchmark` command."""

import logging
import platform
import re
from pathlib import Path
from typing import Any

import torch
import torchvision

import detkit
from detkit.benchmark import auditing, data, finetune, models, ops, prediction, scaling, throughput
from detkit.benchmark.timing import Case
from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.ops import backends
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import choose_device, describe_device
from detkit.utils.files import write_json

log = logging.getLogger(__name__)

_FILE = "benchmark.json"
_HEADLINE = (
    "name",
    "seconds",
    "spread",
    "peer",
    "peer_seconds",
    "peer_spread",
    "speedup",
    "other_peers",
)


def run(config: Config) -> None:
    """Run the suite that `suite` names, log its cases and write `benchmark.json`."""
    settings = config.settings()
    device, output = choose_device(settings.device), open_output(config, "benchmark", [_FILE])
    folder = output.path
    suites = {
        "ops": lambda: ops.run_ops(device),
        "train": lambda: models.run_train(settings, device),
        "throughput": lambda: throughput.run_throughput(settings, device),
        "infer": lambda: models.run_infer(settings, device),
        "predict": lambda: prediction.run_predict(config, device),
        "data": lambda: data.run_data(settings),
        "annotations": data.run_annotations,
        "eval": data.run_eval,
        "scaling": scaling.run_scaling,
        "finetune": lambda: finetune.run_finetune(config, device, folder),
        "audit": lambda: auditing.run_audit(config, folder),
    }
    machine = _describe_machine(device)
    log.info(", ".join(f"{name} {value}" for name, value in machine.items()))
    enable_fast_paths(device)
    torch.manual_seed(settings.seed)
    cases = []
    with output:
        for case in suites[settings.suite]():
            cases.append(case)
            log.info("%s", _show(case))
            with output.replacing(_FILE) as path:
                write_json(path, {"cases": cases, "machine": machine}, indent=2)
    log.info("Wrote %s.", folder / _FILE)


def _describe_machine(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "processor": name[1] if name else platform.processor(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "device": describe_device(device),
        "kernels": backends.choose(device).name,
        "detkit": detkit.__version__,
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
    }


def _show(case: Case) -> str:
    def timed(entry: dict[str, Any], prefix: str) -> str:
        spread = entry.get(f"{prefix}spread")
        return f"{entry[f'{prefix}seconds']:.4g} s" + (f" (spread {spread:.0%})" if spread else "")

    lines = [f"{case['name']}: {timed(case, '')}"]
    for baseline in [case, *case.get("other_peers", [])] if "peer" in case else ():
        lines.append(
            f"{baseline['speedup']:.2f}x against {baseline['peer']}: {timed(baseline, 'peer_')}"
        )
    details = [
        f"{key.removesuffix('_bytes')} {value >> 20:,} MB"
        if key.endswith("_bytes")
        else f"{key} {value:.4g}"
        if isinstance(value, float)
        else f"{key} {value}"
        for key, value in case.items()
        if key not in _HEADLINE and value is not None
    ]
    return "\n    ".join(lines + ([", ".join(details)] if details else []))
