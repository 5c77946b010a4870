"""Starting tiny runs, in this process or in another, and reading what they wrote."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import detkit
from detkit.config import schema
from tests.tiny import TINY

ROOT = Path(__file__).parent.parent


def values(data, folder, **changes):
    """In `changes`, two underscores stand for a dot."""
    own = {key.replace("__", "."): value for key, value in changes.items()}
    short = {"train.max_steps": 4, "train.validations": 1}
    return {**TINY, **short, "data.root": str(data), "output_dir": str(folder), **own}


def train(data, folder, hooks=(), **changes):
    return detkit.train("quickstart", values(data, folder, **changes), hooks=hooks)


def arguments(data, folder, **changes):
    pairs = values(data, folder, **changes).items()
    return ["config=quickstart", *(f"{key}={schema.show(value)}" for key, value in pairs)]


def launch(tool, *words, processes=1):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, *(torchrun if processes > 1 else []), ROOT / f"tools/{tool}.py", *words],
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for_step(process, folder, step):
    log = Path(folder, "log.jsonl")
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(folder):
    """The log without its clock."""
    return [
        {k: v for k, v in line.items() if "seconds" not in k}
        for line in lines(Path(folder, "log.jsonl"))
    ]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
