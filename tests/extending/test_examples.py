"""The code and the commands of docs/extending.md, run as they stand, on a model made tiny."""

import re
import shutil

import pytest
import torch

import detkit
from detkit.export.formats import TRACES_ANY_SIZE
from tests import runs
from tests.manual import snippets

PAGE = runs.ROOT / "docs/extending.md"
FILES, (HEAD, NECK, LOOP) = snippets.files(PAGE), snippets.blocks(PAGE, "sh")


@pytest.fixture
def follow(shapes, tmp_path, monkeypatch):
    """A function that runs a block of commands in a folder that holds the page's files."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    shutil.copytree(shapes, tmp_path / "runs/quickstart/shapes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "detkit.training.setup.generate_shapes", lambda to: shutil.copytree(shapes, to)
    )

    def follow(commands, steps=4):
        snippets.make_presets_tiny(monkeypatch, steps)
        snippets.run_commands(commands, monkeypatch)

    return follow


@pytest.mark.slow
def test_the_attribute_head(follow, shapes, tmp_path):
    if torch.__version__ < TRACES_ANY_SIZE:
        pytest.skip(f"its export needs torch {TRACES_ANY_SIZE}")
    assert FILES["my_head.py"].count("\n") < 40
    follow(HEAD, steps=120)
    log = [line["loss_tint"] for line in runs.lines(tmp_path / "runs/tint/log.jsonl")]
    assert sum(log[-20:]) < 0.5 * sum(log[:20])
    assert "tint,tint_score" in (tmp_path / "runs/tint/predict/predictions.csv").read_text()
    head = {"_target_": "my_head.AttributeHead", "attribute": "tint", "loss_weight": 0.5}
    image = shapes / "images/val_001.jpg"
    found = detkit.Predictor("runs/tint", 0.05, settings={"model.extra_heads": {"tint": head}})(
        image
    )
    exported = detkit.Predictor("runs/tint/export/model.onnx", 0.05)(image)
    assert (
        [own["tint"] for own in exported.attributes]
        == [own["tint"] for own in found.attributes]
        != []
    )
    torch.testing.assert_close(exported.extras, found.extras, atol=1e-3, rtol=0)


def test_the_neck(follow, tmp_path):
    follow(NECK)
    assert "neck.body.down.2.weight" in torch.load(tmp_path / "runs/panet/best.pt")["weights"]
    assert (tmp_path / "runs/panet/eval/metrics.json").exists()


def test_the_loop(follow, tmp_path, capsys):
    follow(LOOP + "python my_batch.py")
    printed = capsys.readouterr().out
    losses = re.findall(r"^\d tensor\(([\d.]+)\)", printed, re.MULTILINE)
    assert len(set(losses)) == 3 and "loss_mask" in printed
    assert (tmp_path / "runs/loop/eval/metrics.json").exists()
