"""An export takes half a minute, so the tests share one of each format."""

import pytest

from tests.export.exports import export


@pytest.fixture(scope="session")
def onnx_file(trained, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return export(trained.best_checkpoint, folder, settings={"input": f"{shapes}/images/val_*"})


@pytest.fixture(scope="session")
def pt2_file(trained, tmp_path_factory):
    return export(trained.best_checkpoint, tmp_path_factory.mktemp("pt2"), "pt2")


@pytest.fixture(scope="session")
def aoti_file(trained, tmp_path_factory):
    return export(trained.best_checkpoint, tmp_path_factory.mktemp("aoti"), "aoti")
