"""Runs the .cu files on the CPU.

device.h lets g++ compile them, under ASan and UBSan, and driver.cpp stands in for the driver's
library. Everything above that is detkit's own: its launch code, and cuda.bindings.
"""

import functools
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

from detkit.ops import backends
from detkit.ops.cuda import compiler, kernels
from tests.ops import sanitizers

HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{HERE}"]
_CHECKS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(folder, sources=None):
    """Compile the emulator in `folder`, from `sources` as `compiler.sources` returns them."""
    sources = sources or compiler.sources()
    for name, text in sources.items():
        (folder / name).write_bytes(text)
    lines = [
        '#include "device.h"',
        "namespace {",  # ASan guards only those `static` arrays that no other file could share
        *(f'#include "{name}"' for name in sources if name.endswith(".cu")),
        "}",
        *(
            f'extern "C" void emulate_{name}(void** at) {{ emulator::call({name}, at); }}'
            for name in kernels.NAMES
        ),
    ]
    (folder / "kernels.cpp").write_text("\n".join(lines))
    driver = ["-O2", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1", HERE / "driver.cpp"]
    subprocess.run([*_COMPILE, *driver, "-ldl", "-o", "libcuda.so.1"], cwd=folder, check=True)
    device = ["-O1", "-g1", "-ffp-contract=off", "-fno-strict-aliasing", *_CHECKS, "kernels.cpp"]
    subprocess.run([*_COMPILE, *device, "libcuda.so.1", "-o", "kernels.so"], cwd=folder, check=True)
    return folder


def run_pytest(folder, arguments):
    """Run pytest in a child process whose `device` fixture uses the kernels built in `folder`."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    variables = {sanitizers.EMULATED_BUILD: folder, "LD_LIBRARY_PATH": path, "OMP_NUM_THREADS": 1}
    return sanitizers.run_pytest(arguments, **variables)


def image():
    return os.fsencode(Path(os.environ[sanitizers.EMULATED_BUILD], "kernels.so"))


@functools.cache
def _kernels():
    return kernels.Kernels(image(), 0)


def install(monkeypatch):
    """Send CPU tensors to the emulated CUDA backend. GPU N's stream is 100 + N."""
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=100 + index)
    )
    monkeypatch.setattr(backends, "choose", lambda _: backends.Choice("native", _kernels(), ()))
