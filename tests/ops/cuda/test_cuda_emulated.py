"""The .cu sources emulated on the CPU, under the sanitizers, on the C++ kernels' test cases."""

import re

import pytest

from detkit.ops.cuda import compiler
from tests.ops import sanitizers
from tests.ops.cuda import emulator

pytestmark = sanitizers.needs_sanitizers
CASES = ["tests/ops/test_kernels.py", "tests/ops/cuda/emulated_launches.py"]
PUBLIC = ["tests/ops/test_pooling.py", "tests/ops/test_suppression.py"]


def test_cuda_kernels_agree_with_the_reference_under_asan(tmp_path):
    outcome = emulator.run_pytest(emulator.build(tmp_path), CASES + PUBLIC)
    sanitizers.assert_clean(*outcome, at_least=240)


WRONG, UNSAFE, DIVERGES = (
    r"AssertionError|E   +assert",
    "Sanitizer|runtime error",
    "threads diverge",
)
RACE = f"{WRONG}|{DIVERGES}"

# A string that occurs once in the sources, its replacement, and what the tests must report.
MUTATIONS = {
    "barrier-before-gather": ("__syncthreads();  // `nearby` is written", "", RACE),
    "barrier-after-gather": ("__syncthreads();  // `nearby` is read", "", RACE),
    "barrier-in-mask": ("__syncthreads();  // the rivals are loaded", "", RACE),
    "barrier-before-sift": ("__syncthreads();  // the survivors are loaded", "", RACE),
    "barrier-after-sift": ("__syncthreads();  // the survivors are read", "", RACE),
    "barrier-in-scan": ("__syncthreads();  // this turn", "//", RACE),
    "half-pixel": ("aligned ? T(0.5)", "aligned ? T(0.49)", WRONG),
    "bound-of-image": (" && index < T(pyramid.images)", "", UNSAFE),
    "bound-of-level": (" || number < 0", "", UNSAFE),
    "bound-of-channels": ("if (has_channels) sum.add", "sum.add", UNSAFE),
    "bound-of-strip": ("x < level.width && ", "", UNSAFE),
    "reach-cut-short": ("smaller(i64(high), size)", "i64(high) - 1", WRONG),
    "bound-of-limit": (" && slot < chunk.limit", "", f"{UNSAFE}|{WRONG}"),
    "bound-of-candidates": ("if (row < sizes.count) box =", "box =", UNSAFE),
    "finite-check": ("!isfinite(length) ? T(0) : ", "", WRONG),
    "strict-threshold": ("> threshold", ">= threshold", WRONG),
    "first-of-ties": ("iou > best_iou", "iou >= best_iou", WRONG),
    "vote-of-some-lanes": ("!__any_sync(kAllLanes, iou > 0)", "!(iou > 0)", DIVERGES),
}


def test_cuda_mutations_still_apply():
    text = b"".join(compiler.sources().values()).decode()
    counts = {name: text.count(mutation[0]) for name, mutation in MUTATIONS.items()}
    assert counts == dict.fromkeys(MUTATIONS, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTATIONS)
def test_cuda_mutation_is_caught(tmp_path, name):
    sources = compiler.sources()
    text, replacement, symptom = MUTATIONS[name]
    (file,) = [file for file in sources if text.encode() in sources[file]]
    sources[file] = sources[file].replace(text.encode(), replacement.encode())
    subject = {"nms.cu": "nms", "match.cu": "match"}.get(file, "roi_align")
    status, output = emulator.run_pytest(emulator.build(tmp_path, sources), [*CASES, "-k", subject])
    assert status != 0
    assert re.search(symptom, output), output[-3000:]
