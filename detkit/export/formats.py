"""How each format is written, and opened again for its check."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from detkit.errors import InputError, first_line
from detkit.export.description import to_metadata
from detkit.export.graph import INPUT, Graph
from detkit.export.runtimes import MAX_ONNX_BYTES, Runner, open_onnx

OPSET = 18  # ONNX Runtime has no RoiAlign from 22 up


class Format(NamedTuple):
    file_name: str
    packages: tuple[str, ...]  # needed besides torch
    write: Callable[[Graph, dict[str, Any], Path], None]  # takes the description
    open: Callable[[Path], Runner]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn at length about their own workings, which a user cannot change."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # A trace that fails prints its whole graph, which would bury the error.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _free_sides(graph: Graph) -> tuple[dict[int, Any]] | None:
    return None if graph.fixed_size else ({0: Dim("height", min=1), 1: Dim("width", min=1)},)


def _write_onnx(graph: Graph, description: dict[str, Any], path: Path) -> None:
    size = sum(tensor.nbytes for tensor in graph.state_dict().values())
    if size > MAX_ONNX_BYTES:
        raise InputError(f"One ONNX file holds 2 GB, not {size >> 20:,} MB. Use format=pt2.")
    program = torch.onnx.export(
        graph,
        (graph.example(),),
        input_names=[INPUT],
        output_names=[output["name"] for output in description["outputs"]],
        dynamic_shapes=_free_sides(graph),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():  # stack traces, with the paths of this machine
        node.metadata_props.clear()
    model.metadata_props.update(to_metadata(description))
    program.save(path, external_data=False)


def _trace(graph: Graph) -> ExportedProgram:
    # Otherwise the program would refuse sides of 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(graph, (graph.example(),), dynamic_shapes=_free_sides(graph))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    return program


def _write_pt2(graph: Graph, description: dict[str, Any], path: Path) -> None:
    torch.export.save(_trace(graph), path, extra_files={"model.json": json.dumps(description)})


def _write_aoti(graph: Graph, description: dict[str, Any], path: Path) -> None:
    from torch._inductor import aoti_compile_and_package, cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError) as error:
        raise InputError(
            f"format=aoti needs a C++ compiler: {first_line(error)}. Install one, or set CXX."
        ) from None
    options = {"aot_inductor.metadata": to_metadata(description), "force_layout_optimization": True}
    program = _trace(graph)
    with _convolutions_channels_last():
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


@contextlib.contextmanager
def _convolutions_channels_last() -> Iterator[None]:
    """Tells Inductor the layout that its convolutions really give.

    It feeds them channels last, but for sizes that are computed in the graph it takes their
    outputs to be channels first, and the package then reads its features scrambled.
    """
    from torch._inductor import ir
    from torch._inductor.kernel import conv

    assumed = conv.conv_layout

    def actual(*arguments: Any, **keywords: Any) -> Any:
        layout = assumed(*arguments, **keywords)
        if len(layout.size) != 4:
            return layout
        _, channels, height, width = layout.size
        strides = [height * width * channels, 1, width * channels, channels]
        return ir.FixedLayout(layout.device, layout.dtype, layout.size, strides)

    with mock.patch.object(conv, "conv_layout", actual):
        yield


def _open_aoti(path: Path) -> Runner:
    from torch._inductor import aoti_load_package

    return aoti_load_package(str(path))


FORMATS = {
    "onnx": Format(
        "model.onnx",
        ("onnx", "onnxscript", "onnxruntime"),
        _write_onnx,
        lambda path: open_onnx(path).run,
    ),
    "pt2": Format("model.pt2", (), _write_pt2, lambda path: torch.export.load(path).module()),
    "aoti": Format("model.pt2", (), _write_aoti, _open_aoti),
}
