"""Helpers to edit an ONNX graph, and the rewrites that keep it to what TensorRT documents."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper
from onnxscript import optimizer

from detkit.inference.onnx_checksum import PLACEHOLDER, fill_in_checksum
from detkit.inference.onnx_runtime import MAX_ONNX_BYTES

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write `model` with its checksum."""
    model.doc_string = PLACEHOLDER
    path.write_bytes(model.SerializeToString())
    fill_in_checksum(path)


def tensor_types(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the element type of each tensor that `graph` describes."""
    values = itertools.chain(graph.input, graph.value_info, graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def fold_weights(model: onnx.ModelProto) -> None:
    """Store the weights that the graph would compute, such as those with a frozen norm in them."""
    limit = MAX_ONNX_BYTES  # the exporter folds only small tensors
    optimizer.fold_constants(model, input_size_limit=limit, output_size_limit=limit)
    replace_nodes(model.graph, list(model.graph.node))


def weighted_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that multiply a tensor by stored weights."""
    stored = {own.name for own in graph.initializer if own.data_type == TensorProto.FLOAT}
    return [node for node in graph.node if node.op_type in _LAYERS and node.input[1] in stored]


def subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph`, and the bodies of its loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from subgraphs(attribute.g)


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Make `nodes` the graph's, without those whose outputs nothing reads."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
            for body in (own for a in node.attribute if a.HasField("g") for own in subgraphs(a.g)):
                needed.update(name for inner in body.node for name in inner.input)
    del graph.node[:]
    graph.node.extend(reversed(kept))
    field: Any
    for field in (graph.initializer, graph.value_info):
        for index in reversed(range(len(field))):
            if field[index].name not in needed:
                del field[index]


def cast(source: str, target: str, to: int) -> onnx.NodeProto:
    """Return a Cast node."""
    return helper.make_node("Cast", [source], [target], f"cast_{target}", to=to)


def use_portable_types(model: onnx.ModelProto) -> None:
    """Rewrite the nodes whose operator TensorRT has, but not for their type."""
    types = {name: own for g in subgraphs(model.graph) for name, own in tensor_types(g).items()}
    for graph in reversed(list(subgraphs(model.graph))):  # bodies first, as their loops are copied
        replace_nodes(graph, [new for node in graph.node for new in _portable(node, types)])


def _portable(node: onnx.NodeProto, types: dict[str, int]) -> Iterator[onnx.NodeProto]:
    dtype, name = types.get(node.input[0]) if node.input else None, node.output[0]
    if dtype is None or dtype in _FLOATS:
        yield node
    elif node.op_type == "Clip":
        low, high = (*node.input[1:], "", "")[:2]
        yield helper.make_node("Max", [node.input[0], *filter(None, [low])], [f"{name}_low"])
        yield helper.make_node("Min", [f"{name}_low", *filter(None, [high])], [name])
    elif node.op_type == "NonZero" or (node.op_type, dtype) == ("Shape", TensorProto.UINT8):
        yield cast(node.input[0], f"{name}_in", TensorProto.FLOAT)
        node.input[0] = f"{name}_in"
        yield node
    elif node.op_type == "CumSum":  # of counts of boxes, which float32 holds exactly
        yield cast(node.input[0], f"{name}_in", TensorProto.FLOAT)
        node.input[0], node.output[0] = f"{name}_in", f"{name}_out"
        yield node
        yield cast(f"{name}_out", name, dtype)
    elif node.op_type in _COMPARISONS and dtype == TensorProto.BOOL:
        yield from (cast(own, f"{name}_{n}", TensorProto.INT32) for n, own in enumerate(node.input))
        yield helper.make_node(node.op_type, [f"{name}_0", f"{name}_1"], [name])
    else:
        yield node
