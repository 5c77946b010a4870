"""Reads the manual's code blocks, and runs its commands on presets made tiny."""

import dataclasses
import re
import runpy
import shlex
import sys

from detkit.cli import main
from detkit.config import presets
from detkit.training.clock import Clock
from tests.runs import ROOT
from tests.tiny import TINY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_NO_DOWNLOAD = {"weights": None, "model.foundation.enabled": False}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def files(page):
    """The blocks that name themselves in their first line, by that name."""
    named = (re.match(r"# (\w+\.\w+)", text) for text in blocks(page, "python", "yaml"))
    return {found[1]: found.string for found in named if found}


def commands(block):
    """Each line as its words, with `torchrun ... tools/X.py` as one process of Python."""
    block = re.sub(r"(?:srun )?torchrun .*?(?=tools/)", "python ", block.replace("\\\n", " "))
    return [
        words
        for line in block.splitlines()
        if (words := shlex.split(line.removesuffix("&"), comments=True))
    ]


def as_arguments(words):
    """The arguments of `detkit` that a command amounts to, or None if it is another program's."""
    found = words[0] == "python" and re.fullmatch(r"tools/(\w+)\.py", words[1])
    return [found[1], *words[2:]] if found and found[1] != "gpu_check" else None


def make_presets_tiny(monkeypatch, steps, changes=()):
    compose, length = presets.compose, {"train.max_steps": steps, "train.epochs": None}
    tiny = TINY | _NO_DOWNLOAD | length | {"train.validations": 1} | dict(changes)
    # A command's own train.max_minutes replaces the preset's length.
    monkeypatch.setattr(
        "detkit.training.trainer.Clock",
        lambda train, *rest: Clock(dataclasses.replace(train, max_steps=steps), *rest),
    )
    monkeypatch.setattr(
        presets, "compose", lambda name: compose(name) | ({} if "/" in name else tiny)
    )


def run_commands(block, monkeypatch):
    """Run detkit's commands and the page's own scripts. Other programs are passed over."""
    for words in commands(block):
        if arguments := as_arguments(words):
            assert main(arguments) == 0, shlex.join(words)
        elif words[0] == "python" and words[1].startswith("my_"):
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(words[1], run_name="__main__")
