"""Using detkit as a library changes no state of the host process."""

import contextlib
import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import hydra
import numpy as np
import pytest
import timm  # noqa: F401  what other libraries do when they are imported is not detkit's doing
import torch
from omegaconf import OmegaConf
from PIL import Image, ImageFile

import detkit
from detkit.config import presets
from detkit.config.compose import Config
from detkit.utils.console import mute_prints
from detkit.utils.host import PrivateGenerator
from detkit.utils.threads import side_threads
from tests import runs
from tests.host_state import unchanged
from tests.labelling.test_add_masks import discs
from tests.labelling.tiny_sam import save_tiny_sam
from tests.tiny import TINY

BOXES = torch.tensor([[4.0, 4, 30, 30], [5, 5, 31, 31]])


@contextlib.contextmanager
def host_logging(*handlers, level=logging.WARNING):
    """Replace pytest's logging with that of a host, which by default has set up none."""
    log, root = logging.getLogger("detkit"), logging.root
    before = root.handlers, root.level
    log.handlers, root.handlers = [], [*handlers]  # the fixture `messages` restores the first
    log.setLevel(logging.NOTSET)
    root.setLevel(level)
    try:
        yield
    finally:
        root.handlers = before[0]
        root.setLevel(before[1])


@pytest.fixture(scope="module")
def model():
    return detkit.build_model("quickstart", TINY, num_classes=1)


@pytest.fixture(scope="module")
def unmasked(tmp_path_factory):
    """A set of boxes, and the keys that give it a SAM."""
    folder = tmp_path_factory.mktemp("unmasked")
    keys = {"add_masks.model": save_tiny_sam(folder / "sam")}
    return discs(folder / "data", [(4, 6, 30, 20)]), keys


@pytest.fixture
def calls(model, trained, shapes, unmasked, tmp_path):
    best, photo = trained.best_checkpoint, shapes / "images/val_001.jpg"
    data = {**TINY, "data.root": shapes, "output_dir": "${oc.env:NO_SUCH_FOLDER,runs}/${seed}"}
    labels = {"boxes": BOXES, "labels": [0, 0], "masks": np.ones((2, 64, 96), bool)}
    features = torch.ones(1, 2, 40, 40)

    def folder():
        return tmp_path / str(threading.get_ident())

    def failure():
        with pytest.raises(detkit.InputError):
            runs.train(shapes, folder(), train__accumulate=3)

    def own_loop():
        loaded = detkit.load_data("quickstart", data)
        return next(iter(loaded.train_loader())), next(iter(loaded.val_loader()))

    def train(**changes):
        return runs.train(shapes, folder(), train__max_steps=2, overwrite=True, **changes)

    return {
        "Predictor": lambda: detkit.Predictor(best)(photo),
        "tiles": lambda: detkit.Predictor(best, tile_size=64)(photo),
        "train": train,
        "workers": lambda: train(data__workers=1),
        "failure": failure,
        "evaluate": lambda: detkit.evaluate(best, {"data.root": shapes, "output_dir": folder()}),
        "build_model": lambda: detkit.build_model("quickstart", TINY, num_classes=2),
        "load_data": own_loop,
        "convert": lambda: detkit.convert(shapes, {"output_dir": folder()}),
        "audit": lambda: detkit.audit(best, {"data.root": shapes, "output_dir": folder()}),
        "add_masks": lambda: detkit.add_masks(unmasked[0], unmasked[1] | {"output_dir": folder()}),
        "make_batch": lambda: detkit.make_batch(model, [photo], [labels]),
        "save": lambda: detkit.save(model, folder() / "model.pt", ["nut"]),
        "ops": lambda: (
            detkit.ops.nms(BOXES, torch.ones(2), 0.5),
            detkit.ops.roi_align(features, [BOXES], 2),
        ),
    }


ENTRY_POINTS = ["Predictor", "train", "evaluate", "build_model", "load_data", "make_batch", "save"]
ENTRY_POINTS += ["convert", "audit", "add_masks"]
ALONE = [*ENTRY_POINTS, "ops", "tiles", "workers", "failure"]


@pytest.mark.parametrize(
    ("name", "threads"), [(name, 1) for name in ALONE] + [(name, 3) for name in ENTRY_POINTS]
)
def test_an_entry_point_changes_nothing(calls, name, threads):
    presets._compose.cache_clear()
    draws = ["torch RNG"] if name == "build_model" else []  # as any nn.Module does
    with host_logging(), unchanged(*draws), ThreadPoolExecutor(threads) as pool:
        if threads == 1:
            calls[name]()
        else:
            for call in [pool.submit(calls[name]) for _ in range(threads)]:
                call.result()


def test_every_public_function_is_covered():
    functions = {name for name in detkit.__all__ if name.islower()}
    assert functions <= set(ENTRY_POINTS)


def test_importing_changes_nothing():
    script = """
import timm, torch
from tests.host_state import unchanged
with unchanged():
    import detkit
    from detkit import *
    detkit.ops
"""
    subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, check=True)


def test_build_model_follows_the_hosts_seed():
    def weights(seed):
        torch.manual_seed(seed)
        return detkit.build_model("quickstart", TINY, num_classes=1).rpn.head.objectness.weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_a_private_generator_serves_every_initialiser():
    with unchanged(), PrivateGenerator():
        layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(3, 4), torch.nn.Embedding(3, 4)]
        values = [layer.weight for layer in layers] + [torch.randn(3), torch.rand(2, 2)]
        values += [torch.nn.init.trunc_normal_(torch.zeros(9))]
    assert all(value.std() > 0 for value in values)


def test_a_host_without_logging_sees_progress_once(calls, capsys):
    with host_logging():
        calls["train"]()
    assert capsys.readouterr().out.count("The best model is") == 1


@pytest.mark.parametrize(("level", "count"), [(logging.INFO, 1), (logging.WARNING, 0)])
def test_the_hosts_handlers_get_each_record_once_at_their_level(calls, capsys, level, count):
    with host_logging():
        calls["Predictor"]()  # the host sets logging up only after its first use of detkit
        logging.basicConfig(stream=sys.stdout, level=level, format="host: %(message)s")
        calls["train"]()
    printed = capsys.readouterr().out
    assert printed.count("host: The best model is") == printed.count("The best model is") == count


def test_a_host_that_uses_hydra_keeps_its_own(tmp_path):
    (tmp_path / "own.yaml").write_text("when: ${now:}")
    presets._compose.cache_clear()
    with hydra.initialize_config_dir(str(tmp_path), "host", version_base="1.2"):
        OmegaConf.register_new_resolver("now", lambda: "teatime", replace=True)
        with unchanged():
            Config("finetune_lite", {"output_dir": "${now:%Y}"})
        assert hydra.compose("own").when == "teatime"
    OmegaConf.clear_resolver("now")


def test_threads_resolve_their_own_interpolations():
    def folder(seed):
        return Config(None, {"seed": seed, "output_dir": "${seed}${optim.momentum}" * 5}).settings()

    with ThreadPoolExecutor(4) as pool:
        found = [settings.output_dir for settings in pool.map(folder, range(12))]
    assert found == [f"{seed}0.9" * 5 for seed in range(12)]


def test_muted_prints_are_only_this_threads(capsys):
    with unchanged(), mute_prints(), ThreadPoolExecutor(1) as pool:
        print("library")
        pool.submit(print, "host").result()
    assert capsys.readouterr().out == "host\n"


def test_threads_share_a_predictor_and_never_see_a_change(trained, shapes, monkeypatch):
    predictor, seen = detkit.Predictor(trained.best_checkpoint), set()
    files = sorted((shapes / "images").glob("val_*")) * 3
    alone, filters, load = predictor(files), [*warnings.filters], ImageFile.ImageFile.load

    def watched(image):
        seen.add((Image.MAX_IMAGE_PIXELS, warnings.filters == filters))
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", watched)
    with unchanged(), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(predictor, files))
    assert seen == {(Image.MAX_IMAGE_PIXELS, True)}
    assert all(torch.equal(a.boxes, b.boxes) for a, b in zip(alone, together, strict=True))


def test_side_threads_use_one_core_and_leave_other_threads_as_they_were():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with side_threads(4) as pool:
            barrier = threading.Barrier(4)
            counts = pool.map(lambda _: (barrier.wait(), torch.get_num_threads())[1], range(4))
            assert list(counts) == [1] * 4
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
