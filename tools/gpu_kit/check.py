"""Runs the parts of the GPU check, each within its limit. It needs the standard library alone."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_kit import KIT, ROOT, plan
from gpu_kit.plan import READY, Job, Part
from gpu_kit.report import PASSED, SKIPPED, Report

_DEVICES = ("cuda", "cpu")
_TOTAL_SECONDS = 520  # leaves time to unpack the kit within 9 minutes
_REHEARSAL_FACTOR = 8  # on the limits, for a CPU


class Process:
    """A running job, in a process group of its own and with its output in a file."""

    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        self.job, self.started = job, time.monotonic()
        folder = Path(tempfile.mkdtemp(dir=environment["GPU_CHECK_WORK"]))
        self._log = folder / "output.txt"
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, *job.arguments],
                cwd=ROOT,
                env=environment | {"GPU_CHECK_WORK": str(folder)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._log.read_text("utf-8", errors="replace")

    def wait_until_ready(self, deadline: float) -> bool:
        """Whether the job is waiting for its turn; if not, it has ended or is out of time."""
        while self._child.poll() is None:
            if READY in self.output.splitlines():
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.2)
        return False

    def finish(self, deadline: float) -> str:
        """Let the job go on, wait for its end or the deadline, and return its status."""
        try:
            if self._child.poll() is None:
                self._child.communicate(b"\n", timeout=max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            self.kill()
        if self._child.returncode:
            return "FAILED"
        is_pytest = "pytest" in self.job.arguments
        return SKIPPED if is_pytest and not re.search(r"\d+ passed", self.output) else PASSED

    def kill(self) -> None:
        if self._child.poll() is None:
            # First gently: torchrun's processes have groups of their own, and it must end them.
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


class Runner:
    """Runs timed parts alone, and each stretch of untimed parts on `width` processes at once."""

    def __init__(
        self, report: Report, environment: dict[str, str], width: int, patience: float = 1
    ) -> None:
        self._report, self._environment = report, environment
        self._width, self._patience = width, patience
        self._due = time.monotonic()  # when the parts so far must have ended
        self._end = self._due + patience * _TOTAL_SECONDS
        self._processes: list[Process] = []
        self._early: dict[tuple[str, str], Process] = {}

    def run(self, parts: Sequence[Part]) -> None:
        try:
            for is_timed, stretch in itertools.groupby(parts, lambda part: part.is_timed):
                if is_timed:
                    for part in stretch:
                        self._run_alone(part, parts)
                else:
                    self._run_together(list(stretch), parts)
        finally:
            self._stop()

    def _stop(self) -> None:
        self._end = 0
        for process in self._processes:
            process.kill()

    def _allot(self, seconds: float) -> float:
        """The deadline of the next part."""
        self._due = max(self._due, time.monotonic()) + self._patience * seconds
        return min(self._end, self._due)

    def _start(self, job: Job) -> Process:
        self._processes.append(process := Process(job, self._environment))
        return process

    def _start_waiting_jobs(self, parts: Sequence[Part]) -> None:
        for part in parts:
            for job in part.jobs:
                if job.waits and (part.name, job.name) not in self._early:
                    self._early[part.name, job.name] = self._start(job)

    def _run_alone(self, part: Part, parts: Sequence[Part]) -> None:
        jobs = list(part.jobs)
        if any(job.waits for job in jobs):
            self._start_waiting_jobs(parts)
            latest = self._end - self._patience * part.seconds / 2
            for job in part.jobs:
                # Nothing is timed while another job compiles, so one that is late is ended.
                if job.waits and not self._early[part.name, job.name].wait_until_ready(latest):
                    self._run_job(part, job, deadline=0)
                    jobs.remove(job)
        deadline = self._allot(part.seconds)
        for job in jobs:
            self._run_job(part, job, deadline)

    def _run_together(self, stretch: Sequence[Part], parts: Sequence[Part]) -> None:
        if self._width > 1:
            self._start_waiting_jobs(parts)
        deadline = self._allot(max(part.seconds for part in stretch))
        with ThreadPoolExecutor(self._width) as pool:
            try:
                futures = [
                    pool.submit(self._run_job, part, job, deadline)
                    for part in stretch
                    for job in part.jobs
                ]
                for future in futures:
                    future.result()
            except BaseException:
                self._stop()  # or leaving the pool would wait for them
                raise

    def _run_job(self, part: Part, job: Job, deadline: float) -> None:
        process = self._early.get((part.name, job.name))
        if process is None and time.monotonic() >= min(deadline, self._end):
            self._report.add(part.name, job.name, "NOT STARTED", 0, "")
            return
        process = process or self._start(job)
        status = process.finish(deadline)
        seconds = time.monotonic() - process.started
        self._report.add(part.name, job.name, status, seconds, process.output)


@contextlib.contextmanager
def _environment(kit: Path, device: str) -> Iterator[dict[str, str]]:
    """The jobs' variables. The kit's wheels go into a temporary folder, not into this Python."""
    with tempfile.TemporaryDirectory(prefix="detkit-gpu-check-") as work:
        # The checkout comes first, so that a change to it needs no new kit.
        path = [str(ROOT), str(ROOT / "tools")]
        own = {"GPU_CHECK_WORK": work, "GPU_CHECK_KIT": str(kit), "GPU_CHECK_DEVICE": device}
        if wheels := sorted(kit.glob("wheels/*.whl")):
            path.append(f"{work}/site")
            install = ["install", "-qq", "--no-index", "--no-deps", "--target", path[-1]]
            subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
            own["HF_HUB_OFFLINE"] = "1"
        own |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
        own |= {"DETKIT_KERNELS": "native"}  # or torchvision's could pass in their place
        own |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        threads = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "6"}  # jobs share cores
        yield threads | dict(os.environ) | own


def _count_cards() -> int:
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(count, stdout=subprocess.PIPE, check=True).stdout)


def main(arguments: Sequence[str], usage: str) -> int:
    """The exit status: 0 if no job failed, 1 if one did, and 2 for a wrong command."""
    defaults = {"report": "runs/gpu", "device": "cuda", "kit": str(KIT), "parts": ""}
    given = dict(argument.partition("=")[::2] for argument in arguments)
    options, known = defaults | given, [part.name for part in plan.parts(0)]
    wanted = options["parts"].split(",") if options["parts"] else known
    if given.keys() - defaults or set(wanted) - set(known) or options["device"] not in _DEVICES:
        print(f"{usage}\ndevice is cuda or cpu. The parts are {', '.join(known)}.", file=sys.stderr)
        return 2
    kit, is_gpu = Path(options["kit"]).resolve(), options["device"] == "cuda"
    if "kit" in given and not (kit / "wheels").is_dir():
        print(f"{kit} is not a kit. `make gpu-kit` packs one.", file=sys.stderr)
        return 2
    cards = _count_cards() if is_gpu else 0
    if is_gpu and not cards:
        print("PyTorch finds no CUDA card. device=cpu rehearses the check.", file=sys.stderr)
        return 2

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended too
    report, width = Report(Path(options["report"])), max(1, len(os.sched_getaffinity(0)) * 2 // 3)
    with _environment(kit, options["device"]) as environment:
        runner = Runner(report, environment, width, 1 if is_gpu else _REHEARSAL_FACTOR)
        runner.run([part for part in plan.parts(cards) if part.name in wanted])
    return 0 if report.close() else 1
