"""The programs in docs/examples, built and run as a user would.

The ONNX Runtime one needs that library where CMake looks, as in the CMAKE_PREFIX_PATH variable.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.export.exports import assert_same_masks, export, predictor, scene
from tests.runs import ROOT

EXAMPLES = ROOT / "docs/examples"
RULES = ["exact", "whole_pixels"]

_WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["detkit", "torch", "torchvision", "onnx"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def check(trained, shapes, tmp_path):
    def run(command, model, rule="exact", run=trained):
        image, masks = tmp_path / "image.ppm", tmp_path / "masks"
        scene(shapes, (200, 310)).save(image)
        printed = subprocess.check_output([*command, model, image, "0.1", masks], text=True)
        rows = np.array([line.split()[:6] for line in printed.splitlines()], dtype=float)

        settings = {"model.mask_head.paste": rule}
        expected = predictor(run.best_checkpoint, settings)(image).above(0.1)
        assert rows[:, 0].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(rows[:, 1], expected.scores, atol=1e-3, rtol=0)
        np.testing.assert_allclose(rows[:, 2:], expected.boxes, atol=0.05, rtol=0)
        files = sorted(masks.iterdir(), key=lambda path: int(path.stem))
        assert_same_masks([np.array(Image.open(file)) > 0 for file in files], expected)
        return printed, expected

    return run


def with_rule(onnx_file, rule, folder):
    """Copy the file with another paste rule, which is outside the graph and needs no new export."""
    model = onnx.load(onnx_file)
    next(entry for entry in model.metadata_props if entry.key == "paste").value = rule
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def build(name, folder, *options):
    if shutil.which("cmake") is None:
        pytest.skip("CMake is not installed")
    words = ["cmake", "-S", EXAMPLES / "cpp" / name, "-B", folder, *options]
    configured = subprocess.run(words, capture_output=True, text=True)
    if "ONNX Runtime was not found" in configured.stderr:
        pytest.skip("ONNX Runtime's C++ library was not found; set CMAKE_PREFIX_PATH to it")
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "detect"


@pytest.fixture(scope="module")
def onnxruntime_program(tmp_path_factory):
    return build("onnxruntime", tmp_path_factory.mktemp("build"))


@pytest.mark.parametrize("rule", RULES)
def test_python(rule, check, onnx_file, tmp_path):
    command = [sys.executable, "-c", _WITHOUT_TORCH, EXAMPLES / "python/detect.py"]
    printed, expected = check(command, with_rule(onnx_file, rule, tmp_path), rule)
    assert [line.split()[6] for line in printed.splitlines()] == expected.names


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_cpp_with_onnxruntime(rule, onnxruntime_program, check, onnx_file, tmp_path):
    check([onnxruntime_program], with_rule(onnx_file, rule, tmp_path), rule)


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"\x89PNG", b"P6 4 4 255 abc", b"P6 -4 9 255 abc"])
def test_cpp_refuses_a_bad_image(content, onnxruntime_program, onnx_file, tmp_path):
    (tmp_path / "bad.ppm").write_bytes(content)
    words = [onnxruntime_program, onnx_file, tmp_path / "bad.ppm"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 1 and "bad.ppm" in result.stderr


@pytest.mark.slow
def test_cpp_with_libtorch(check, aoti_file, tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}"
    check([build("libtorch", tmp_path / "build", prefix)], aoti_file)


@pytest.fixture(scope="module")
def fine_file(trained_fine, shapes, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("fine"), {"input": f"{shapes}/images/val_*"}
    return export(trained_fine.best_checkpoint, folder, settings=settings)


@pytest.mark.slow
def test_python_draws_fine_masks(check, fine_file, trained_fine):
    command = [sys.executable, "-c", _WITHOUT_TORCH, EXAMPLES / "python/detect.py"]
    check(command, fine_file, run=trained_fine)


@pytest.mark.slow
def test_cpp_with_onnxruntime_draws_fine_masks(onnxruntime_program, check, fine_file, trained_fine):
    check([onnxruntime_program], fine_file, run=trained_fine)


@pytest.mark.slow
def test_cpp_with_libtorch_draws_fine_masks(check, trained_fine, tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}"
    model = export(trained_fine.best_checkpoint, tmp_path / "export", "aoti")
    check([build("libtorch", tmp_path / "build", prefix)], model, run=trained_fine)
