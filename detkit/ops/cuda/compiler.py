"""Compilation of the .cu files with the NVRTC that ships with PyTorch. It needs no GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from detkit.errors import first_line
from detkit.ops.cuda import cache

OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


class Output(NamedTuple):
    """What NVRTC produced for one target."""

    cubin: bytes  # empty for a virtual architecture
    ptx: bytes
    log: str


def _call(function: str, *arguments: Any) -> Any:
    try:
        status, *outputs = getattr(nvrtc, function)(*arguments)
    except Exception as error:  # each release has its own error for a missing library
        raise OSError(f"NVRTC does not load: {first_line(error)}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise OSError(f"{function} failed with {status.name}")
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    return _call("nvrtcVersion")


def architectures() -> list[int]:
    """Return the architectures that NVRTC supports, such as 86 for sm_86."""
    return list(_call("nvrtcGetSupportedArchs"))


def sources() -> dict[str, bytes]:
    """Return the content of each .cu and .cuh file by name."""
    return {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.cu*"))}


def choose_target(capability: tuple[int, int]) -> str:
    """Return the target for a compute capability: `sm_N`, or `compute_N` if NVRTC lacks that.

    The second gives PTX, which the driver compiles for a GPU that is newer than NVRTC.
    """
    arch = 10 * capability[0] + capability[1]
    known = [number for number in architectures() if number <= arch]
    if not known:
        raise OSError(f"NVRTC {version()[0]} does not support a GPU as old as sm_{arch}")
    return f"sm_{arch}" if arch in known else f"compute_{max(known)}"


def build(capability: tuple[int, int]) -> bytes:
    """Return the cubin or PTX for a compute capability, cached on disk. Raises OSError."""
    target = choose_target(capability)

    def make() -> bytes:
        output = compile_sources(target)
        return output.cubin or output.ptx

    return cache.get_or_create(cache.entry("image", sources(), OPTIONS, target, version()), make)


def compile_sources(target: str, extra_options: Sequence[str] = ()) -> Output:
    """Compile all .cu files as one program. Raises OSError with NVRTC's log on failure."""
    files = sources()
    main = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cu")).encode()
    names = [name.encode() for name in files]
    program = _call(
        "nvrtcCreateProgram", main, b"detkit.cu", len(files), list(files.values()), names
    )
    try:
        options = [x.encode() for x in (f"--gpu-architecture={target}", *OPTIONS, *extra_options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise OSError(f"NVRTC cannot compile for {target} ({status.name}): {log.strip()[:600]}")
        return Output(_fetch(program, "CUBIN"), _fetch(program, "PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, part: str) -> bytes:
    """Return one of NVRTC's outputs. Text keeps its NUL terminator, which PTX needs."""
    content = bytearray(_call(f"nvrtcGet{part}Size", program))
    if content:
        _call(f"nvrtcGet{part}", program, content)
    return bytes(content)
