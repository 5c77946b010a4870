"""Files that load without an error in PyTorch, but hold no usable model."""

import shutil
import zipfile

import pytest
import timm
import torch

import detkit
from detkit.checkpoint.reading import read_checkpoint
from tests import runs
from tests.tiny import TINY


def with_zeros(source, target):
    """Copy an archive with up to 64 KB of zeros inside its largest tensor."""
    with zipfile.ZipFile(source) as archive:
        entry = max(archive.infolist(), key=lambda entry: entry.file_size)
    content, size = bytearray(source.read_bytes()), min(1 << 16, entry.file_size // 2)
    start = entry.header_offset + entry.file_size // 4
    content[start : start + size] = bytes(size)
    target.write_bytes(content)
    torch.load(target)  # which notices nothing
    return target


def test_zeros_in_a_checkpoint_are_refused_wherever_it_is_used(trained, shapes, tmp_path):
    path = with_zeros(trained.best_checkpoint, tmp_path / "best.pt")
    for use in (
        lambda: detkit.Predictor(path),
        lambda: detkit.evaluate(path, {"data.root": shapes}),
        lambda: runs.train(shapes, tmp_path / "run", weights=str(path)),
    ):
        with pytest.raises(detkit.InputError, match=r"best\.pt is truncated or damaged"):
            use()


def test_a_run_does_not_resume_from_zeros(trained, tmp_path):
    folder = shutil.copytree(trained.output_dir, tmp_path / "run")
    with_zeros(folder / "last.pt", folder / "last.pt")
    with pytest.raises(detkit.InputError, match=r"last\.pt is truncated or damaged"):
        detkit.train("quickstart", {"output_dir": folder, "resume": True})


def test_damaged_backbone_files_are_refused(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state, path := tmp_path / "backbone.pth")
    settings = TINY | {"model.backbone.pretrained": path}
    with_zeros(path, path)
    with pytest.raises(detkit.InputError, match=r"backbone\.pth is damaged"):
        detkit.build_model("quickstart", settings, num_classes=1)
    state["bn1.running_var"][0] = torch.nan
    torch.save(state, path)
    with pytest.raises(detkit.InputError, match=r"NaN or infinity in bn1\.running_var"):
        detkit.build_model("quickstart", settings, num_classes=1)


def test_a_file_saved_without_checksums_still_opens(trained, tmp_path):
    content = torch.load(trained.best_checkpoint)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(content, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(tmp_path / "a.pt").weights.keys() == content["weights"].keys()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weights_never_pass_in_silence(trained, tmp_path, messages, value):
    content, path = torch.load(trained.best_checkpoint), tmp_path / "a.pt"
    content["weights"]["rpn.head.objectness.bias"][0] = value
    torch.save(content, path)
    with pytest.raises(detkit.InputError, match=r"a\.pt has NaN or infinity in 1 tensors \(rpn"):
        detkit.Predictor(path)
    content["settings"]["model.fpn.custom"] = {"_target_": "my.Neck"}
    torch.save(content, path)
    read_checkpoint(path)
    assert "has NaN or infinity in 1 tensors" in messages()


@pytest.mark.parametrize(
    "pack",
    [
        lambda model: model.state_dict(),
        lambda model: {"model": torch.nn.DataParallel(model).state_dict(), "epoch": 3},
        lambda model: {"state_dict": model.state_dict(prefix="detector.")},
        lambda model: model,
    ],
    ids=["plain", "wrapped", "as an attribute", "whole"],
)
def test_a_model_saved_by_torch_points_to_detkit_save(tmp_path, pack):
    torch.save(pack(detkit.build_model("quickstart", TINY, num_classes=1)), tmp_path / "a.pt")
    with pytest.raises(detkit.InputError, match=r"detkit model.*detkit\.save\(model"):
        detkit.Predictor(tmp_path / "a.pt")
