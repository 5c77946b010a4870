"""Rewrites an ONNX model's layers in fp16. Resizing, norms and box arithmetic stay in fp32."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from detkit.export.onnx_graph import cast, fold_weights, replace_nodes, weighted_layers

_FOLLOW_IN_HALF = ("Relu", "MaxPool", "Add")


def to_half(model: onnx.ModelProto) -> None:
    """Run the layers in fp16, and what lies between two of them."""
    fold_weights(model)
    graph, nodes = model.graph, []
    layers = {node.output[0] for node in weighted_layers(graph)}
    stored = {own.name: own for own in graph.initializer}
    made_in_half, has_half = set[str](), set[str]()
    for node in graph.node:
        follows = node.op_type in _FOLLOW_IN_HALF and made_in_half.issuperset(node.input)
        if not (follows or node.output[0] in layers):
            nodes.append(node)
            continue
        for name in set(node.input) - has_half - {""}:
            if name in stored:
                values = numpy_helper.to_array(stored[name]).clip(-65504, 65504).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(values, f"{name}_fp16"))
            else:
                nodes.append(cast(name, f"{name}_fp16", TensorProto.FLOAT16))
        output = node.output[0]
        made_in_half.add(output)
        has_half.update([*node.input, output])
        node.input[:] = [name and f"{name}_fp16" for name in node.input]
        node.output[0] = f"{output}_fp16"
        nodes += [node, cast(node.output[0], output, TensorProto.FLOAT)]
    replace_nodes(graph, nodes)
