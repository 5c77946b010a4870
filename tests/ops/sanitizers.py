"""Runs the kernels' tests in a child process under AddressSanitizer and UBSan."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPU_BUILD = "DETKIT_TEST_CPU_BUILD"
EMULATED_BUILD = "DETKIT_TEST_EMULATED_BUILD"

needs_sanitizers = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


def _runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def run_pytest(arguments, **variables):
    """Return pytest's exit status and output. Tensors get red zones too, through malloc."""
    environment = os.environ | {
        # ASan must find the C++ runtime when it starts, or the first exception aborts.
        "LD_PRELOAD": f"{_runtime('libasan.so')} {_runtime('libstdc++.so')}",
        # New memory is filled with NaN, so that an output left unwritten shows.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
        ":malloc_fill_byte=255:max_malloc_fill_size=16777216:quarantine_size_mb=16",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    options = ["-q", "-x", "--capture=sys", "--tb=short", "-p", "no:cacheprovider"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return child.returncode, child.stdout


def assert_clean(status, output, at_least):
    assert status == 0, output[-6000:]
    assert "Sanitizer" not in output
    assert "runtime error" not in output
    assert int(re.search(r"(\d+) passed", output)[1]) >= at_least
