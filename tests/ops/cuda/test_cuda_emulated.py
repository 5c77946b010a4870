"""The .cu text on the CPU, under the sanitizers, on the cases that the C++ kernels meet."""

import re

import pytest

pytest.importorskip("cuda.bindings")

from detkit.ops.cuda import compiler
from tests.ops import sanitizers
from tests.ops.cuda import emulator

pytestmark = sanitizers.needs_sanitizers
CASES = ["tests/ops/test_kernels.py", "tests/ops/cuda/emulated_launches.py"]
PUBLIC = ["tests/ops/test_pooling.py", "tests/ops/test_suppression.py"]


def test_cuda_kernels_agree_with_the_reference_under_asan(tmp_path):
    outcome = emulator.run_pytest(emulator.build(tmp_path), CASES + PUBLIC)
    sanitizers.assert_clean(*outcome, at_least=240)


WRONG, UNSAFE, DIVERGES = r"AssertionError|E   +assert", "Sanitizer|runtime error", "diverge"

# The file, the text, what replaces it, the tests to run, and what they must report.
DAMAGES = {
    "barrier-before-gather": (
        "roi_align.cu",
        "__syncthreads();  // `nearby` is written",
        "",
        "roi_align",
        WRONG,
    ),
    "barrier-after-gather": (
        "roi_align.cu",
        "__syncthreads();  // `nearby` is read",
        "",
        "roi_align",
        WRONG,
    ),
    "barrier-in-mask": ("nms.cu", "__syncthreads();  // the rivals are loaded", "", "nms", WRONG),
    "barrier-before-sift": (
        "nms.cu",
        "__syncthreads();  // the survivors are loaded",
        "",
        "nms",
        WRONG,
    ),
    "barrier-after-sift": (
        "nms.cu",
        "__syncthreads();  // the survivors are read",
        "",
        "nms",
        WRONG,
    ),
    "barrier-in-scan": ("nms.cu", "__syncthreads();  // this turn", "// ", "nms", WRONG),
    "half-pixel": ("sampling.cuh", "aligned ? T(0.5)", "aligned ? T(0.49)", "roi_align", WRONG),
    "bound-of-image": ("sampling.cuh", " && index < T(pyramid.images)", "", "roi_align", UNSAFE),
    "bound-of-level": ("roi_align.cu", " || number < 0", "", "roi_align", UNSAFE),
    "bound-of-channels": (
        "roi_align.cu",
        "if (has_channels) sum.add",
        "sum.add",
        "roi_align",
        UNSAFE,
    ),
    "bound-of-pixels": (
        "sampling.cuh",
        "return {i64(low), smaller(i64(high), size)}",
        "return {i64(low), i64(high) + 1}",
        "roi_align",
        f"{UNSAFE}|{WRONG}",
    ),
    "bound-of-limit": ("nms.cu", " && slot < chunk.limit", "", "nms", UNSAFE),
    "bound-of-candidates": ("match.cu", "if (row < sizes.count) box =", "box =", "match", UNSAFE),
    "finite-check": ("sampling.cuh", "!isfinite(length) ? T(0) : ", "", "roi_align", WRONG),
    "strict-threshold": ("nms.cu", "> threshold", ">= threshold", "nms", WRONG),
    "first-of-ties": ("match.cu", "iou > best_iou", "iou >= best_iou", "match", WRONG),
    "vote-of-some-lanes": (
        "match.cu",
        "if (!__any_sync(kAllLanes, iou > 0))",
        "if (!(iou > 0))",
        "match",
        DIVERGES,
    ),
}


def test_cuda_damages_still_apply():
    sources = compiler.sources()
    counts = {name: sources[d[0]].count(d[1].encode()) for name, d in DAMAGES.items()}
    assert counts == dict.fromkeys(DAMAGES, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", DAMAGES)
def test_cuda_damage_is_caught(tmp_path, name):
    file, text, replacement, subject, symptom = DAMAGES[name]
    sources = compiler.sources()
    sources[file] = sources[file].replace(text.encode(), replacement.encode())
    status, output = emulator.run_pytest(emulator.build(tmp_path, sources), [*CASES, "-k", subject])
    assert status != 0
    assert re.search(symptom, output), output[-3000:]
