from pathlib import Path

import pytest
import torch

from detkit.checkpoint.format import VERSION, Checkpoint, describe_model, save_checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.config import schema
from detkit.errors import InputError
from detkit.structures import Category
from tests.checkpoint import samples

CHECKPOINT = Checkpoint(
    describe_model(schema.to_settings({"model.fpn.channels": 8})),
    [Category(0, "größe"), Category(7, "fig")],
    {"layer.weight": torch.arange(6000.0)},
    licence="CC BY-SA 3.0",
    held_out=["a.jpg"],
    training={"step": 3},
)


@pytest.fixture
def path(tmp_path):
    save_checkpoint(tmp_path / "best.pt", CHECKPOINT)
    return tmp_path / "best.pt"


def rewrite(path, **changes):
    torch.save(torch.load(path, weights_only=True) | changes, path)


def test_all_that_was_saved_comes_back(path):
    for name in (path, path.parent):
        loaded = read_checkpoint(name)
        assert loaded._replace(weights={}) == CHECKPOINT._replace(weights={})
        torch.testing.assert_close(loaded.weights, CHECKPOINT.weights)


def test_pytorchs_restricted_loader_reads_a_runs_files(trained):
    best, last = (
        torch.load(file, weights_only=True)
        for file in (trained.best_checkpoint, trained.last_checkpoint)
    )
    assert (best["format"], best["version"]) == ("detkit", VERSION)
    assert "training" in last and "training" not in best


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, error, monkeypatch):
    def fail(content, file):
        file.write(b"half")
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        save_checkpoint(path, CHECKPOINT)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("length", [0, 1, 100, 20_000, -10])
def test_a_truncated_file_is_named(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"best\.pt is truncated or damaged"):
        read_checkpoint(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"best\.pt: there is no such checkpoint\.$"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": VERSION + 1, "written_by": "9.0"}, r"from detkit 9\.0.*upgrade"),
        ({"settings": {"model.fpn.novelty": 1}}, r"model\.fpn\.novelty.*upgrade"),
        ({"settings": {"model.fpn.channels": -1}}, r"best\.pt: model\.fpn\.channels=-1"),
        ({"classes": [{"id": 1}]}, "not a complete detkit checkpoint"),
        ({"version": None}, "not a complete detkit checkpoint"),
    ],
)
def test_a_newer_or_broken_file_is_refused(path, change, message):
    rewrite(path, **change)
    with pytest.raises(InputError, match=message):
        read_checkpoint(path)


def test_a_file_cannot_set_keys_that_import_code(path):
    rewrite(path, settings={"train.hooks": [{"_target_": "my.Hook"}]})
    assert "train.hooks" not in read_checkpoint(path).settings


def test_class_names_do_not_rename_a_detkit_model(path, messages):
    assert read_checkpoint(path, ["a", "b"]).classes == CHECKPOINT.classes
    assert "class_names is not used" in messages()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_released_version_still_opens_and_detects_the_same(version):
    """The samples are never written again. See `samples.py`."""
    path = Path(__file__).with_name(f"version_{version}.pt")
    expected = torch.load(path, weights_only=True)["expected"]
    assert read_checkpoint(path).classes == samples.CLASSES
    torch.testing.assert_close(samples.detect(path), expected, atol=2e-3, rtol=0)
