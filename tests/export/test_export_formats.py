import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import detkit
from tests.export.exports import OUTPUTS, assert_same_detections, open_file, predictor, scene
from tests.runs import ROOT

FORMATS = ["onnx", "pt2", pytest.param("aoti", marks=pytest.mark.slow)]


@pytest.mark.parametrize("format", FORMATS)
def test_one_loaded_file_gives_the_predictors_detections(format, trained, shapes, request):
    path = request.getfixturevalue(f"{format}_file")
    run, reference = open_file(path, format), predictor(trained.best_checkpoint)
    described = json.loads(path.with_name("model.json").read_text())["outputs"]
    assert [(output["name"], output["shape"]) for output in described] == list(
        zip(OUTPUTS, [[100, 4], [100], [100], [], [100, 28, 28]], strict=True)
    )

    normal = [scene(shapes, size) for size in [(480, 640), (333, 200), (32, 32), (500, 170)]]
    slivers = [scene(shapes, size) for size in [(1, 1), (2, 3000), (3000, 1)]]
    for image in [*normal[:3], Image.new("RGB", (90, 70)), normal[3], *slivers]:
        outputs, expected = run(image), reference(image)
        assert_same_detections(outputs, expected)
        assert len(expected) > 0 or not any(image is each for each in normal)
        assert described == [
            {"name": name, "dtype": value.dtype.name, "shape": list(value.shape)}
            for name, value in outputs.items()
        ]


def test_onnx_is_one_file_of_standard_operators(onnx_file):
    written = {path.name for path in onnx_file.parent.glob("[!.]*")}
    assert written == {"model.onnx", "model.onnx.json", "model.json"}
    model = onnx.load(onnx_file, load_external_data=False)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert not model.functions
    assert {node.domain for node in model.graph.node} == {""}
    assert {"RoiAlign", "NonMaxSuppression"} <= {node.op_type for node in model.graph.node}

    def shape(value):
        return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]

    assert [(i.name, shape(i)) for i in model.graph.input] == [("image", ["height", "width", 3])]
    assert [shape(o) for o in model.graph.output] == [[100, 4], [100], [100], [], [100, 28, 28]]


def test_the_description_is_in_the_file_and_beside_it(onnx_file, pt2_file):
    beside = json.loads(onnx_file.with_name("model.json").read_text())
    assert [row["name"] for row in beside["classes"]] == ["circle", "triangle", "star"]
    assert (beside["paste"], beside["score_threshold"]) == ("exact", 0.05)
    assert beside["versions"]["detkit"] == detkit.__version__
    assert {"torch", "onnx", "onnxruntime"} <= beside["versions"].keys()
    assert beside.pop("file") == "model.onnx"
    check = beside.pop("check")
    assert check["images"] == 4 + 4 and check["detections"] > 10
    assert 0 < check["largest_difference"]["boxes"] < 0.05

    inside = {entry.key: entry.value for entry in onnx.load(onnx_file).metadata_props}
    plain = ("format", "paste")
    assert {k: v if k in plain else json.loads(v) for k, v in inside.items()} == beside

    with zipfile.ZipFile(pt2_file) as archive:
        assert json.loads(archive.read("model/extra/model.json"))["classes"] == beside["classes"]


def test_files_do_not_tell_where_they_were_made(onnx_file, pt2_file, trained):
    for path in (onnx_file, pt2_file):
        for folder in (ROOT / "detkit", sys.prefix, trained.best_checkpoint.parent):
            assert str(folder).encode() not in path.read_bytes()


_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["detkit", "torchvision", "timm"]))  # importing them now fails
import torch
found = torch.export.load(sys.argv[1]).module()(torch.load(sys.argv[2]))
torch.save(found, sys.argv[2])
"""


def test_pt2_runs_with_torch_alone(pt2_file, trained, shapes, tmp_path):
    image, file = scene(shapes), tmp_path / "exchange.pt"
    torch.save(torch.from_numpy(np.array(image)), file)
    subprocess.run([sys.executable, "-c", _TORCH_ALONE, pt2_file, file], check=True)
    outputs = {name: value.numpy() for name, value in torch.load(file).items()}
    assert outputs["count"] > 0
    assert_same_detections(outputs, predictor(trained.best_checkpoint)(image))


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_damaged_onnx_file_is_refused(byte, onnx_file, tmp_path):
    content = bytearray(onnx_file.read_bytes())
    weights = max((t.raw_data for t in onnx.load(onnx_file).graph.initializer), key=len)
    start = content.index(weights)
    content[start : start + 64] = byte * 64
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(detkit.InputError, match=r"model.onnx is damaged: its checksum"):
        detkit.Predictor(tmp_path / "model.onnx")


def test_an_onnx_file_that_a_tool_has_rewritten_opens(onnx_file, tmp_path):
    model = onnx.load(onnx_file)
    model.metadata_props.add(key="optimised_by", value="another tool")
    onnx.save(model, tmp_path / "model.onnx")
    assert detkit.Predictor(tmp_path / "model.onnx").classes == detkit.Predictor(onnx_file).classes
