import json
import shutil
import sys

import pytest
import torch

from detkit.cli import main
from detkit.export.formats import FORMATS
from tests.runs import snapshot


@pytest.fixture
def export(trained, tmp_path):
    """Return a function that exports into `tmp_path/out` and gives the exit status."""

    def run(*words, checkpoint=trained.best_checkpoint):
        return main(["export", f"checkpoint={checkpoint}", f"output_dir={tmp_path}/out", *words])

    return run


def write_with(monkeypatch, write):
    monkeypatch.setitem(FORMATS, "onnx", FORMATS["onnx"]._replace(write=write))


@pytest.fixture
def copying_exporter(onnx_file, monkeypatch):
    """Make the exporter write the file of `trained`, whatever the checkpoint."""
    write_with(monkeypatch, lambda graph, description, path: shutil.copy(onnx_file, path))


def changed(checkpoint, key, folder):
    content = torch.load(checkpoint)
    content["weights"][key] += 0.05
    torch.save(content, folder / "changed.pt")
    return folder / "changed.pt"


@pytest.mark.parametrize(
    "key", ["roi_heads.box.deltas.bias", "roi_heads.branches.mask.classes.weight"]
)
def test_a_file_that_fails_its_check_is_not_kept(
    key, export, copying_exporter, trained, tmp_path, messages
):
    other = changed(trained.best_checkpoint, key, tmp_path)
    assert export(checkpoint=other) == 2
    assert "does not give the detections of" in messages()
    assert list((tmp_path / "out").iterdir()) == []

    assert export() == 0
    assert "Largest differences: boxes" in messages()
    before = snapshot(tmp_path / "out")
    assert export(checkpoint=other) == 2
    assert snapshot(tmp_path / "out") == before


def test_a_full_disk_is_explained_and_leaves_nothing(export, monkeypatch, tmp_path, messages):
    def write(graph, description, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    write_with(monkeypatch, write)
    assert export() == 2
    assert "model.onnx could not be written: No space left" in messages()
    assert list((tmp_path / "out").iterdir()) == []


def test_a_check_without_detections_says_so(export, monkeypatch, messages):
    def open_blind(path):
        nothing = {"boxes": torch.zeros(1, 4), "scores": torch.zeros(1), "labels": torch.zeros(1)}
        return lambda image: {**nothing, "count": 0}

    blind = FORMATS["onnx"]._replace(write=lambda *given: given[-1].touch(), open=open_blind)
    monkeypatch.setitem(FORMATS, "onnx", blind)
    assert export() == 2
    assert export("model.detections.score_threshold=1") == 0
    assert "the check proves little" in messages()


def test_the_licence_and_the_tiles_are_passed_on(
    export, copying_exporter, trained, tmp_path, messages
):
    torch.save(torch.load(trained.best_checkpoint) | {"licence": "CC BY-SA 3.0"}, tmp_path / "a.pt")
    assert export("predict.tile_size=48", checkpoint=tmp_path / "a.pt") == 0
    description = json.loads((tmp_path / "out/model.json").read_text())
    assert description["licence"] == "CC BY-SA 3.0"
    assert description["settings"]["predict.tile_size"] == 48
    assert "tiles of 48 pixels" in messages()


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_a_missing_package_is_named(package, export, monkeypatch, tmp_path, messages):
    monkeypatch.setitem(sys.modules, package, None)
    assert export() == 2
    assert f"needs the package {package} " in messages()
    assert "pip install onnx onnxscript onnxruntime" in messages()
    assert not (tmp_path / "out").exists()


def test_aoti_without_a_compiler(export, messages):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert export("format=aoti") == 2
    assert "needs a C++ compiler" in messages()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("checkpoint=null", "Give the model"),
        ("checkpoint=model.onnx", "is an exported model"),
        ("format=tflite", "'onnx', 'pt2' or 'aoti'"),
        ("device=cuda", "exported on the CPU"),
        ("export.input_size=[0,5]", "export.input_size=[0,5]"),
        ("export.input_size=640", "export.input_size=640"),
        ("input=nowhere", "names no image"),
        (f"input={__file__}", "cannot be read as an image"),
        ("model.fpn.channels=8", "cannot be set"),
    ],
)
def test_mistakes_are_refused_before_any_work(word, message, export, tmp_path, messages):
    assert export(word) == 2
    assert message in messages()
    assert not (tmp_path / "out").exists()


def test_a_trace_that_fails_does_not_print_its_graph(export, monkeypatch, messages, capsys):
    class Branching(torch.nn.Module):
        def forward(self, values):
            return values if values.sum().item() > 0 else -values

    write_with(monkeypatch, lambda *_: torch.export.export(Branching(), (torch.ones(2),)))
    assert export() == 2
    assert "data-dependent" in messages()
    assert "def forward" not in capsys.readouterr().err


def test_an_exporter_that_gives_up_is_explained(export, monkeypatch, messages, tmp_path):
    def give_up(graph, description, path):
        raise RuntimeError("cannot guard on this size")

    write_with(monkeypatch, give_up)
    assert export() == 2
    assert "cannot guard on this size" in messages() and "export.input_size" in messages()
    assert list((tmp_path / "out").iterdir()) == []


def test_each_format_keeps_its_model_and_its_description(export, onnx_file, monkeypatch, tmp_path):
    def write(graph, description, path):
        path.write_text(description["format"])

    run = FORMATS["onnx"].open(onnx_file)
    for name, own in FORMATS.items():
        monkeypatch.setitem(FORMATS, name, own._replace(write=write, open=lambda _: run))
    out = tmp_path / "out"
    assert export() == 0
    for name in (".detkit-export.jsonl", "model.onnx.json"):  # format version 1 wrote neither
        (out / name).unlink()
    before = snapshot(out)
    assert export("overwrite=false") == 2 and snapshot(out) == before
    assert export("format=aoti") == export("format=pt2") == export("format=pt2") == 0
    for name, format in {
        "model.onnx": "onnx",
        "model.aoti.pt2": "aoti",
        "model.pt2": "pt2",
    }.items():
        description = json.loads((out / f"{name}.json").read_text())
        assert (out / name).read_text() == description["format"] == format
        assert description["file"] == name
    assert json.loads((out / "model.json").read_text()) == description
