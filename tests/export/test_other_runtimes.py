"""The ONNX file in OpenVINO, against TensorRT's documentation, and in fp16 and int8."""

import importlib
import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import detkit
from detkit.cli import main
from detkit.export import onnx_graph
from detkit.export.formats import FORMATS
from tests.export.exports import assert_same_detections, export, open_file, predictor, scene

# Of the operators that TensorRT 10.15 documents, those that exports use, by their types.
FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS, FLAGS = {*FLOATS, TensorProto.INT32, TensorProto.INT64}, {TensorProto.BOOL}
IN_TENSORRT = {
    "AveragePool Ceil Clip Conv ConvTranspose CumSum Erf Exp Floor Gemm GridSample": FLOATS,
    "InstanceNormalization LayerNormalization Log MatMul MaxPool NonMaxSuppression": FLOATS,
    "DepthToSpace NonZero Reciprocal Resize RoiAlign Round Sigmoid Softmax Sqrt": FLOATS,
    "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul": NUMBERS,
    "IsNaN Neg Pad Pow Range ReduceMax ReduceMean ReduceMin ReduceSum Relu": NUMBERS,
    "ScatterElements ScatterND Sign Sub TopK": NUMBERS,
    "And Not Or Xor": FLAGS,
    "Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity": NUMBERS
    | FLAGS,
    "Loop Reshape Shape Slice Split Squeeze Tile Transpose Unsqueeze Where": NUMBERS | FLAGS,
    "Cast": {*NUMBERS, *FLAGS, TensorProto.UINT8},
}


def assert_fits_tensorrt(path):
    allowed = {op: types for ops, types in IN_TENSORRT.items() for op in ops.split()}
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    graphs = list(onnx_graph.subgraphs(graph))
    types = {name: own for each in graphs for name, own in onnx_graph.tensor_types(each).items()}
    used = {(n.op_type, types[n.input[0]]) for each in graphs for n in each.node if n.input}
    assert [(op, own) for op, own in used if own not in allowed.get(op, ())] == []
    options = [a for n in graph.node if n.op_type == "Resize" for a in n.attribute]
    assert not any(a.s == b"cubic" or (a.name == "antialias" and a.i) for a in options)
    assert [name for name, own in types.items() if own not in NUMBERS | FLAGS] == ["image"]


@pytest.fixture
def in_openvino(monkeypatch):
    monkeypatch.setenv("CI", "true")  # or importing it sends telemetry
    core = importlib.import_module("openvino").Core()

    def load(path):
        model = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        names = [output.name for output in onnx.load(path).graph.output]
        return lambda image: dict(zip(names, model(np.array(image)).to_tuple(), strict=True))

    return load


@pytest.fixture
def reduced(onnx_file, trained, shapes, tmp_path, monkeypatch):
    """Return a function that exports in a precision, without tracing the model again."""
    copying = FORMATS["onnx"]._replace(write=lambda *given: shutil.copy(onnx_file, given[-1]))
    monkeypatch.setitem(FORMATS, "onnx", copying)
    monkeypatch.setattr("detkit.export.quantizing._MIN_CHANNELS", 16)
    keys = {"input": f"{shapes}/images", "predict.score_threshold": 0.3}
    return lambda precision: export(
        trained.best_checkpoint, tmp_path, settings=keys | {"export.precision": precision}
    )


def check_openvino(run, checkpoint, shapes):
    for size in [None, (200, 310), (97, 45), (1500, 2003)]:
        image = scene(shapes, size)
        outputs = {name: value for name, value in run(image).items() if "mask_" not in name}
        assert_same_detections(outputs, predictor(checkpoint)(image))
    blank = np.zeros((50, 50, 3), np.uint8)
    assert run(blank)["count"] == len(predictor(checkpoint)(blank))


def test_the_file_suits_openvino_and_tensorrt(onnx_file, in_openvino, trained, shapes):
    assert_fits_tensorrt(onnx_file)
    check_openvino(in_openvino(onnx_file), trained.best_checkpoint, shapes)


def test_tensorrt_parses_the_file(onnx_file):
    pytest.importorskip("tensorrt_rtx_libs")
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    model = onnx.shape_inference.infer_shapes(onnx.load(onnx_file))
    graph, tensors = model.graph, {own.name: own for own in model.graph.value_info}
    # This edition lacks NonZero, and its RoiAlign needs a GPU. Their results become inputs.
    for node in [node for node in graph.node if node.op_type in ("NonZero", "RoiAlign")]:
        graph.node.remove(node)
        graph.input.append(tensors[node.output[0]])
    builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    assert parser.parse(model.SerializeToString()), str(parser.get_error(0))
    assert network.num_outputs == len(graph.output)


@pytest.mark.slow
def test_so_does_one_with_a_vit_and_fine_masks(in_openvino, trained_fine, shapes, tmp_path):
    assert_fits_tensorrt(path := export(trained_fine.best_checkpoint, tmp_path))
    check_openvino(in_openvino(path), trained_fine.best_checkpoint, shapes)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "FLOAT16"), ("int8", "INT8")])
def test_a_reduced_file_finds_the_same_objects(
    precision, dtype, reduced, in_openvino, trained, shapes, messages
):
    path, image = reduced(precision), scene(shapes)
    stored = [own for own in onnx.load(path).graph.initializer if len(own.dims) > 1]
    largest = max(stored, key=lambda own: np.prod(own.dims))
    assert TensorProto.DataType.Name(largest.data_type) == dtype
    if precision == "fp16":
        assert_fits_tensorrt(path)
    description = json.loads(path.with_name("model.json").read_text())
    figures = description["check"]["precision"]
    assert description["precision"] == precision and "agree with the checkpoint" in messages()
    assert figures["images"] == (8 if precision == "int8" else 16) and figures["agreement"] > 0.85
    assert 0.85 < figures["box_iou"] < 1 and figures["mask_iou"] > 0.85
    best = predictor(trained.best_checkpoint)(image).boxes[0].numpy()
    found = [run(image)["boxes"] for run in (open_file(path, "onnx"), in_openvino(path))]
    for boxes in [*found, detkit.Predictor(path, 0.05)(image).boxes.numpy()]:
        assert np.abs(boxes - best).max(1).min() < 2


def test_a_large_loss_is_a_warning(reduced, monkeypatch, caplog):
    monkeypatch.setattr("detkit.export.quantizing._WEIGHT_LEVELS", 0.6)
    reduced("int8")
    assert [r.levelname for r in caplog.records if "agree with" in r.getMessage()] == ["WARNING"]


@pytest.mark.parametrize(("word", "fix"), [("format=pt2", "format=onnx"), ("seed=0", "input=")])
def test_int8_needs_onnx_and_images(word, fix, trained, messages):
    assert (
        main(["export", f"checkpoint={trained.best_checkpoint}", "export.precision=int8", word])
        == 2
    )
    assert fix in messages()
