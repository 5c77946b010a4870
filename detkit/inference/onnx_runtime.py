"""Runs exported ONNX files with ONNX Runtime."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.checkpoint.exported import INPUT
from detkit.errors import InputError, first_line
from detkit.inference.onnx_checksum import verify_checksum
from detkit.structures import Size
from detkit.utils.extras import import_extra
from detkit.utils.files import read_bytes

MAX_ONNX_BYTES = 2**31 - 1  # protobuf's limit on one file

# An exported graph: maps an image [H, W, C] to the outputs by name.
GraphFunction = Callable[[Tensor], Mapping[str, Tensor]]


class OnnxModel(NamedTuple):
    """An open ONNX file."""

    run: GraphFunction
    metadata: dict[str, str]
    fixed_size: Size | None  # the only input size that it accepts, or None for any


def require_packages(purpose: str, *names: str) -> None:
    """Raise an `InputError` that names the `export` extra if a package cannot be imported."""
    for name in names:
        import_extra(name, "export", purpose, " ".join(names))


def open_onnx(path: Path) -> OnnxModel:
    """Load the file into an ONNX Runtime session on the CPU."""
    require_packages(f"Running {path}", "onnxruntime")
    import onnxruntime

    content = read_bytes(path, MAX_ONNX_BYTES)
    verify_checksum(content, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise InputError(
            f"{path} is damaged, or is not an ONNX file: {first_line(error)}"
        ) from None
    names = [output.name for output in session.get_outputs()]
    size = next((tuple(i.shape[:2]) for i in session.get_inputs() if i.name == INPUT), ())

    def run(image: Tensor) -> dict[str, Tensor]:
        outputs = session.run(names, {INPUT: image.numpy()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    is_fixed = len(size) == 2 and all(isinstance(side, int) for side in size)
    return OnnxModel(run, session.get_modelmeta().custom_metadata_map, size if is_fixed else None)
