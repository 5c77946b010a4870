import logging
import os
import shutil
from pathlib import Path

import pytest

from tests.tiny import ACCURATE, TINY

# No test may depend on a download.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share costly fixtures go to one worker, which then makes each only once."""
    for item in items:
        uses_export = {"onnx_file", "pt2_file"} & {*item.fixturenames}
        is_export = uses_export or item.path.name == "test_export_formats.py"
        item.add_marker(pytest.mark.xdist_group("exports" if is_export else item.path.stem))


@pytest.fixture(autouse=True)
def messages(caplog):
    """Sends detkit's messages to `caplog`, and gives a function that returns them as text."""
    log = logging.getLogger("detkit")
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [logging.NullHandler()], True
    log.setLevel(logging.INFO)
    yield lambda: "\n".join(r.getMessage() for r in caplog.records if r.name.startswith("detkit"))
    log.handlers, log.level, log.propagate = before


@pytest.fixture(scope="session")
def real_data():
    """The folder that DETKIT_REAL_DATA names, with `data/` and `reference/` in it."""
    folder = os.environ.get("DETKIT_REAL_DATA")
    if not folder:
        pytest.skip("DETKIT_REAL_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A generated set of 12 training and 4 validation images. Copy it before changing it."""
    from detkit.data.synthetic import generate_shapes

    return generate_shapes(tmp_path_factory.mktemp("shapes"), train=12, val=4, size=(64, 96))


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A run of a tiny Mask R-CNN that has learnt enough to find some of the shapes."""
    import detkit

    folder = tmp_path_factory.mktemp("trained")
    length = {"train.max_steps": 150, "train.validations": 1}
    return detkit.train("quickstart", {**TINY, **length, "data.root": shapes, "output_dir": folder})


@pytest.fixture(scope="session")
def trained_fine(shapes, tmp_path_factory):
    """As `trained`, with fine masks, a foundation model and Muon."""
    from tests.runs import train

    return train(shapes, tmp_path_factory.mktemp("fine"), train__max_steps=120, **ACCURATE)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
