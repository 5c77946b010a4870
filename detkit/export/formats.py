"""The export formats: how each is written, and loaded again for the export check."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from detkit.checkpoint.exported import INPUT
from detkit.config.schema import Settings
from detkit.errors import InputError, first_line
from detkit.export.description import to_metadata
from detkit.export.graph import ExportGraph
from detkit.inference.onnx_runtime import MAX_ONNX_BYTES, GraphFunction, open_onnx
from detkit.utils import torch_private

OPSET = 18  # ONNX Runtime has no RoiAlign from 22 up
TRACES_ANY_SIZE = "2.14"  # torch 2.11 cannot trace sizes that the graph itself computes


class Format(NamedTuple):
    """An export format: its file name, its requirements, and how to write and load it."""

    file_name: str
    packages: tuple[str, ...]  # needed besides torch
    write: Callable[[ExportGraph, dict[str, Any], Path], None]  # takes the description
    open: Callable[[Path], GraphFunction]


@contextlib.contextmanager
def silence_exporters() -> Iterator[None]:
    """Suppress the exporters' many warnings about their internals, which a user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # A trace that fails prints its whole graph, which would bury the error.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _dynamic_shapes(graph: ExportGraph) -> tuple[dict[int, Any]] | None:
    return None if graph.fixed_size else ({0: Dim("height", min=1), 1: Dim("width", min=1)},)


def _write_onnx(graph: ExportGraph, description: dict[str, Any], path: Path) -> None:
    size = sum(tensor.nbytes for tensor in graph.state_dict().values())
    if size > MAX_ONNX_BYTES:
        raise InputError(f"The model's {size >> 20:,} MB exceed ONNX's 2 GB limit. Use format=pt2.")
    program = torch.onnx.export(
        graph,
        (graph.example(),),
        input_names=[INPUT],
        output_names=[output["name"] for output in description["outputs"]],
        dynamic_shapes=_dynamic_shapes(graph),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():  # stack traces, which hold local paths
        node.metadata_props.clear()
    model.metadata_props.update(to_metadata(description))
    from detkit.export import onnx_graph  # which needs the extra

    onnx_graph.use_portable_types(proto := program.model_proto)
    onnx_graph.save_model(proto, path)


def _trace(graph: ExportGraph) -> ExportedProgram:
    """Trace `graph` with `torch.export`, and strip the stack traces, which hold local paths."""
    with torch_private.allow_sides_of_one():
        program = torch.export.export(
            graph, (graph.example(),), dynamic_shapes=_dynamic_shapes(graph)
        )
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    return program


def _write_pt2(graph: ExportGraph, description: dict[str, Any], path: Path) -> None:
    torch.export.save(_trace(graph), path, extra_files={"model.json": json.dumps(description)})


def _write_aoti(graph: ExportGraph, description: dict[str, Any], path: Path) -> None:
    try:
        torch_private.find_cpp_compiler()
    except RuntimeError as error:
        raise InputError(
            f"format=aoti needs a C++ compiler: {first_line(error)}. Install one, or set CXX."
        ) from None
    torch_private.aoti_compile(_trace(graph), path, to_metadata(description))


FORMATS = {
    "onnx": Format(
        "model.onnx",
        ("onnx", "onnxscript", "onnxruntime"),
        _write_onnx,
        lambda path: open_onnx(path).run,
    ),
    "pt2": Format("model.pt2", (), _write_pt2, lambda path: torch.export.load(path).module()),
    "aoti": Format("model.pt2", (), _write_aoti, torch_private.aoti_load),
}


def write_graph(
    target: Format, graph: ExportGraph, description: dict[str, Any], path: Path, settings: Settings
) -> None:
    """Write `graph` in the `target` format; turn an exporter's failure into an `InputError`."""
    try:
        target.write(graph, description, path)
    except (InputError, OSError):
        raise
    except Exception as error:  # each stage of PyTorch's exporters has errors of its own
        fix = "another format" if graph.fixed_size else "export.input_size=[HEIGHT,WIDTH]"
        if torch.__version__ < TRACES_ANY_SIZE:
            fix = f"torch {TRACES_ANY_SIZE} or newer, which opens the same checkpoint, or {fix}"
        raise InputError(
            f"PyTorch cannot export this model, with the backbone {settings.model.backbone.label}, "
            f"as {settings.format}: {first_line(error.__cause__ or error)}\nTry {fix}."
        ) from error
