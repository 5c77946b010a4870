"""Static int8 quantisation of an ONNX model's wide layers, as QuantizeLinear and DequantizeLinear.

A general quantiser would round the boxes and the pixels' weights too, and has no answer to the few
huge channels of a ViT. Those are moved into the weights, as in SmoothQuant (Xiao et al., 2023).
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.numpy_helper import to_array

from detkit.checkpoint.exported import INPUT
from detkit.export.onnx_graph import fold_weights, replace_nodes, weighted_layers

_MIN_CHANNELS = 32  # narrower layers cost little, and most of them predict boxes or scores
_WEIGHT_LEVELS = 63  # with 127, a sum of two products overflows on a CPU without VNNI
_TINY = 1e-8
_MAX_SPREAD = 4  # of the largest channel over the median one; beyond it, an input is smoothed

Range = tuple[np.ndarray, np.ndarray]  # the lowest and the highest values: of each channel, or all


def quantize(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> None:
    """Quantise `model` in place, to the ranges that its tensors have on `images`."""
    fold_weights(model)
    graph = model.graph
    stored = {own.name: own for own in graph.initializer}
    layers = {
        node.output[0]: node
        for node in weighted_layers(graph)
        if node.op_type != "ConvTranspose"
        and stored[node.input[1]].dims[_output_axis(node)] >= _MIN_CHANNELS
        and (len(stored[node.input[1]].dims) == 2 or node.op_type == "Conv")
    }
    maps = _feature_maps(graph, layers)
    rows = {node.input[0] for node in layers.values() if node.op_type != "Conv"}
    ranges = _calibrate(model, maps, rows, images)

    editor = _Editor(graph)
    for node in graph.node:
        if node.output[0] in layers:
            editor.quantize_inputs(node, stored, ranges[node.input[0]])
        editor.nodes.append(node)
        if (name := node.output[0]) in maps:
            node.output[0] = f"{name}_exact"
            editor.round(node.output[0], name, ranges[name])
    replace_nodes(graph, editor.nodes)


def _output_axis(node: onnx.NodeProto) -> int:
    """Return the axis of a layer's weights along which its outputs lie."""
    is_transposed = any(own.name == "transB" and own.i for own in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else 1


def _feature_maps(graph: onnx.GraphProto, layers: Mapping[str, onnx.NodeProto]) -> set[str]:
    """Return the tensors on both sides of each convolution, which runtimes fuse with it."""
    readers = collections.defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def after_relu(name: str) -> str:
        is_fused = [own.op_type for own in readers[name]] == ["Relu"]
        return readers[name][0].output[0] if is_fused else name

    convolutions = [node for node in layers.values() if node.op_type == "Conv"]
    return {own for n in convolutions for own in (n.input[0], after_relu(n.output[0]))}


def _calibrate(
    model: onnx.ModelProto, maps: set[str], rows: set[str], images: Iterable[np.ndarray]
) -> dict[str, Range]:
    """Return the range of each of `maps`, and that of each last-axis channel of `rows`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    ranks = {own.name: len(own.type.tensor_type.shape.dim) for own in model.graph.value_info}
    del probe.graph.output[:]
    names = sorted(maps | rows)
    for name in names:
        axes = np.arange(ranks[name] - (name in rows))
        probe.graph.initializer.append(numpy_helper.from_array(axes, f"{name}_axes"))
        for op in ("ReduceMin", "ReduceMax"):
            output = f"{name}_{op}"
            probe.graph.node.append(
                helper.make_node(op, [name, f"{name}_axes"], [output], keepdims=0)
            )
            probe.graph.output.append(
                helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
            )
    session = onnxruntime.InferenceSession(
        probe.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    seen = [session.run(None, {INPUT: image}) for image in images]
    lows, highs = ([np.stack(own) for own in list(zip(*seen, strict=True))[n::2]] for n in (0, 1))
    return {
        name: (low.min(0).clip(max=0), high.max(0).clip(min=0))
        for name, low, high in zip(names, lows, highs, strict=True)
    }


def _round_kernels(values: np.ndarray) -> np.ndarray:
    """Round weights so that each kernel of a convolution keeps its sum, as SQuant does.

    Neighbouring pixels are alike, so errors of one sign would add up.
    """
    rounded = np.round(values)
    if values.ndim != 4:
        return rounded
    errors = (values - rounded).reshape(*values.shape[:2], -1)
    missing = np.round(errors.sum(2, keepdims=True))
    ranks = (-errors * np.sign(missing)).argsort(2).argsort(2)  # the closest calls first
    return rounded + (np.sign(missing) * (ranks < np.abs(missing))).reshape(values.shape)


class _Editor:
    """Collects the nodes of the quantised graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self.nodes = graph, list[onnx.NodeProto]()
        self._shared: set[str] = set()

    def _constant(self, name: str, values: np.ndarray) -> str:
        if name not in self._shared:  # the pyramid's levels share the RPN's weights
            self._shared.add(name)
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def round(self, source: str, target: str, span: Range) -> float:
        """Add `target`, the tensor `source` in 256 steps over `span`, and return a step's size."""
        low, high = float(span[0].min()), float(span[1].max())
        scale = max(high - low, _TINY) / 255
        levels = [
            self._constant(f"{target}_scale", np.array(scale, np.float32)),
            self._constant(f"{target}_zero", np.array(round(-low / scale), np.uint8)),
        ]
        self._add("QuantizeLinear", [source, *levels], f"{target}_uint8")
        self._add("DequantizeLinear", [f"{target}_uint8", *levels], target)
        return scale

    def quantize_inputs(
        self, node: onnx.NodeProto, stored: Mapping[str, onnx.TensorProto], span: Range
    ) -> None:
        """Give a layer int8 weights, and a linear one a rounded input of its own."""
        name, axis, weights = node.output[0], _output_axis(node), to_array(stored[node.input[1]])
        key, step = node.input[1], 0.0
        if node.op_type != "Conv":
            source, key, peaks = node.input[0], name, np.maximum(-span[0], span[1])
            usual = max(float(np.median(peaks)), _TINY)
            if node.op_type == "MatMul" and peaks.max() > _MAX_SPREAD * usual:
                # A quiet channel is not amplified, as another image may wake it.
                factors = np.sqrt(np.abs(weights).max(axis).clip(min=_TINY) / peaks.clip(min=usual))
                weights, span = weights / factors[:, None], (span[0] * factors, span[1] * factors)
                inputs = [source, self._constant(f"{name}_smoothing", factors)]
                self._add("Mul", inputs, source := f"{name}_smooth")
            node.input[0] = f"{name}_input"
            step = self.round(source, node.input[0], span)
        others = tuple(own for own in range(weights.ndim) if own != axis)
        scales = np.abs(weights).max(others, keepdims=True).clip(min=_TINY) / _WEIGHT_LEVELS
        if node.op_type == "Gemm" and len(node.input) > 2:  # or ONNX Runtime leaves it in fp32
            bias = to_array(stored[node.input[2]])
            scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / step / 2**30)
            node.input[2] = self._dequantized(
                f"{name}_bias", bias, step * scales.ravel(), np.int32, 0
            )
        node.input[1] = self._dequantized(f"{key}_weights", weights, scales, np.int8, axis, name)

    def _dequantized(
        self,
        key: str,
        values: np.ndarray,
        scales: np.ndarray,
        dtype: Any,
        axis: int,
        user: str = "",
    ) -> str:
        """Store `values` as integers under `key`, and return the name of `user`'s floats."""
        inputs = [
            self._constant(f"{key}_integers", _round_kernels(values / scales).astype(dtype)),
            self._constant(f"{key}_scales", scales.ravel().astype(np.float32)),
            self._constant(f"{key}_zeros", np.zeros(scales.size, dtype)),
        ]
        self._add("DequantizeLinear", inputs, name := f"{key}_for_{user}", axis=axis)
        return name

    def _add(self, op: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self.nodes.append(helper.make_node(op, inputs, [output], f"to_{output}", **attributes))
