"""What is particular to the C++ kernels: their builds, their threads and their memory safety."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from detkit.ops import primitives
from detkit.ops.cpu import library
from tests.ops import cases, sanitizers
from tests.ops.test_kernels import pool


@pytest.mark.parametrize(
    ("capability", "widest"), [("DEFAULT", "baseline"), ("SVE256", "baseline"), ("AVX2", "avx2")]
)
def test_no_build_is_wider_than_the_processor(monkeypatch, capability, widest):
    if widest not in library.runnable_builds():
        pytest.skip(f"this machine has no {widest} build")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert next(iter(library.runnable_builds())) == widest


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_the_builds_know_nothing_of_pytorch_or_python():
    builds = library.runnable_builds()
    assert builds
    for path in builds.values():
        content = path.read_bytes()
        assert not [name for name in (b"libtorch", b"libc10", b"libpython") if name in content]


@pytest.mark.parametrize("changed", [None, "nms.cpp", "runtime.h"])
def test_a_build_is_refused_once_its_sources_change(tmp_path, monkeypatch, changed):
    folder = shutil.copytree(Path(library.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(library, "__file__", str(folder / "library.py"))
    if changed is None:
        (folder / "nms copy.cpp").write_text("// a stray file")
        assert library.load.__wrapped__().detkit_nms
        return
    with (folder / changed).open("a") as file:
        file.write("// newer\n")
    with pytest.raises(OSError, match="built from other sources; run `make install`"):
        library.load.__wrapped__()


@pytest.mark.skipif(sys.platform != "linux", reason="makes a symbolic link, and reads Makefiles")
def test_sources_are_stamped_in_any_folder_and_beside_an_editors_files(tmp_path):
    root, part = tmp_path / "my code [1]", "detkit/ops/cpu"
    folder = shutil.copytree(sanitizers.ROOT / part, root / part)
    (folder / ".#nms.cpp").symlink_to("nowhere")
    shutil.copy(sanitizers.ROOT / "CMakeLists.txt", root)
    if not (cmake := shutil.which("cmake")):
        pytest.skip("needs cmake")
    subprocess.run(
        [cmake, "-S", root, "-B", tmp_path / "build", "-G", "Unix Makefiles"], check=True
    )
    flags = (tmp_path / "build/CMakeFiles/baseline.dir/flags.make").read_text()
    assert f"nms.cpp={hashlib.sha256((folder / 'nms.cpp').read_bytes()).hexdigest()}" in flags


@pytest.mark.parametrize("channels_last", [False, True])
def test_results_do_not_depend_on_the_thread_count(channels_last):
    case = cases.pyramid(channels=107, count=200)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            pooled = pool(case, "cpu", layouts=(channels_last, channels_last))
            results.append([*pooled, *primitives.match(*cases.MATCHING["tied-anchors"])])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.slow
@sanitizers.needs_sanitizers
@pytest.mark.parametrize("width", library.runnable_builds())
def test_every_case_is_clean_under_asan_and_ubsan(tmp_path, width):
    options = ["-DDETKIT_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++"]
    subprocess.run(["cmake", "-S", sanitizers.ROOT, "-B", tmp_path, *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--target", width, "-j", "2"], check=True)
    build = {sanitizers.CPU_BUILD: tmp_path / f"kernels-{width}.so"}
    files = [
        f"tests/ops/test_{name}.py" for name in ("kernels", "pooling", "suppression", "layers")
    ]
    sanitizers.assert_clean(*sanitizers.run_pytest(files, **build), at_least=200)
