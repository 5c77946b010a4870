"""The GPU check's limits and report, the kit's size, and the rehearsal of both without a GPU."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from gpu_kit import MACHINE_PACKAGES, MACHINE_PYTHON, check, pack, plan
from gpu_kit.plan import Job, Part
from gpu_kit.report import Report

from tests.runs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check is for Linux")


def job(name, code, waits=False):
    return Job(name, ["-c", code], waits)


def run(folder, *parts):
    report = Report(folder / "report")
    check.Runner(report, os.environ | {"GPU_CHECK_WORK": str(folder)}, workers=2).run(parts)
    verdict = report.close()
    jobs = json.loads((folder / "report/results.json").read_text())["jobs"]
    return verdict, {entry["job"]: entry for entry in jobs}


def test_a_job_that_fails_or_hangs_costs_only_itself(tmp_path):
    figure = """print('RESULT {"rate": 3}', flush=True)"""
    verdict, jobs = run(
        tmp_path,
        Part("a", 2, [job("hangs", f"{figure}; import time; time.sleep(600)"), job("late", "")]),
        Part("b", 60, [job("fails", "raise ValueError('the cause')"), job("fine", figure)], False),
    )
    assert not verdict
    assert {name: entry["status"] for name, entry in jobs.items()} == {
        "hangs": "TIMED OUT",
        "late": "NOT STARTED",
        "fails": "FAILED",
        "fine": "passed",
    }
    assert jobs["hangs"]["figures"] == jobs["fine"]["figures"] == [{"rate": 3}]
    assert "ValueError: the cause" in (tmp_path / "report/log.txt").read_text()
    files = {path.name for path in (tmp_path / "report").iterdir()}
    assert files == {"log.txt", "results.json", "summary.txt"}


def test_each_result_is_on_disk_before_the_next_job_starts(tmp_path):
    read = f"import json; seen = json.load(open({str(tmp_path / 'report/results.json')!r}))"
    second = job(
        "second", f"{read}; assert len(seen['jobs']) == 1; assert seen['verdict'] != 'passed'"
    )
    verdict, jobs = run(tmp_path, Part("a", 60, [job("first", ""), second]))
    assert verdict and len(jobs) == 2


def test_a_waiting_job_starts_beside_the_untimed_ones_and_is_timed_after_them(tmp_path):
    paths = f"import os, time; os.chdir({str(tmp_path)!r})\n"
    untimed = paths + "while not os.path.exists('begun'): time.sleep(0.05)\nopen('done', 'w')"
    timed = paths + "open('begun', 'w'); print('READY', flush=True); input(); open('done')"
    verdict, jobs = run(
        tmp_path,
        Part("a", 60, [job("untimed", untimed)], False),
        Part("b", 60, [job("timed", timed, waits=True)]),
    )
    assert verdict and list(jobs) == ["untimed", "timed"]


def test_a_late_compilation_is_ended_before_the_others_are_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_TOTAL_SECONDS", 33)  # the jobs have 3 seconds to get ready
    codes = {
        "ready": "print('READY', flush=True); input()",
        "late": "import time; time.sleep(600)",
        "ended": "",
    }
    _, jobs = run(tmp_path, Part("a", 60, [job(*own, waits=True) for own in codes.items()]))
    statuses = [(name, entry["status"]) for name, entry in jobs.items()]
    assert statuses == [("late", "TIMED OUT"), ("ended", "passed"), ("ready", "passed")]


def test_tests_that_were_all_skipped_do_not_count_as_passed(tmp_path):
    (tmp_path / "test_none.py").write_text("import pytest\ndef test_it(): pytest.skip()")
    _, jobs = run(tmp_path, Part("a", 60, [Job("tests", ["-m", "pytest", str(tmp_path)])]))
    assert jobs["tests"]["status"] == "skipped"


@pytest.mark.parametrize("word", ["devise=cpu", "device=tpu", "parts=sped", "kit=nowhere"])
def test_a_wrong_command_is_refused(word, capsys):
    assert check.main([word], "usage") == 2
    assert capsys.readouterr().err


def test_a_kit_past_the_limit_is_refused_with_its_largest_files(tmp_path):
    for name, size in (("weights", pack.LIMIT_BYTES - 2), ("wheel", 1)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    assert pack.check_size(tmp_path.iterdir()) == 64 * 2**20 - 1
    (tmp_path / "more").write_bytes(b"x")
    with pytest.raises(SystemExit, match=r"under 64.*weights \(64\.0\)"):
        pack.check_size(tmp_path.iterdir())


def test_a_folder_that_is_no_kit_is_not_replaced(tmp_path):
    with pytest.raises(SystemExit, match="not a kit"):
        pack.pack(tmp_path)


def test_the_kit_brings_what_the_machine_lacks():
    missing = set(pack.missing_packages())
    assert {"hydra-core", "antlr4-python3-runtime", "pydantic-core", "pycocotools"} <= missing
    assert "tifffile" in missing and not {"imagecodecs", "pyproj"} & missing  # extras stay out
    assert not {"torch", "numpy", "timm", "cuda-bindings"} & missing


@pytest.fixture
def bare_python():
    """The GPU machine's Python with its packages alone. It is kept, as it takes 5 GB to fetch."""
    folder = ROOT / "build" / "gpu-machine"
    python, stamp = folder / "bin/python", folder / "packages.txt"
    if not stamp.exists() or stamp.read_text().split() != list(MACHINE_PACKAGES):
        base = shutil.which(os.environ.get("DETKIT_KIT_PYTHON", f"python{MACHINE_PYTHON}"))
        if not base or subprocess.run([base, "-V"], capture_output=True).returncode:
            pytest.fail(f"Name a Python {MACHINE_PYTHON} in DETKIT_KIT_PYTHON.")
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", *MACHINE_PACKAGES], check=True)
        stamp.write_text("\n".join(MACHINE_PACKAGES))
    return python


@pytest.mark.slow
def test_the_rehearsal_passes_with_the_machines_packages_and_no_index(bare_python, tmp_path):
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    kit, report = tmp_path / "kit", tmp_path / "report"
    subprocess.run([sys.executable, ROOT / "tools/pack_gpu_kit.py", kit], env=online, check=True)
    assert subprocess.run([bare_python, "-c", "import hydra"], capture_output=True).returncode

    offline = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PIP_NO_INDEX": "1"}
    offline["OMP_NUM_THREADS"] = "1"  # beside other tests, two would spin, waiting for a core
    arguments = ["device=cpu", f"kit={kit}", f"report={report}"]
    status = subprocess.run([bare_python, ROOT / "tools/gpu_check.py", *arguments], env=offline)
    assert status.returncode == 0, (report / "summary.txt").read_text()
    jobs = json.loads((report / "results.json").read_text())["jobs"]
    assert [entry["status"] for entry in jobs] == ["passed" for p in plan.parts(0) for _ in p.jobs]
    figures = {entry["part"]: entry["figures"] for entry in jobs}
    assert figures["self-test"][0]["kernels"] == "native"
    expected = "nuts" if os.environ.get("DETKIT_REAL_DATA") else "shapes"
    assert figures["fine-tunes"][0]["data"] == expected
