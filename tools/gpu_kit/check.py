"""The runner of the GPU check's parts, each within its time limit. Standard library only."""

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
_REHEARSAL_FACTOR = 8  # multiplies the time limits for the rehearsal on a CPU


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
        """Wait for the job to print `READY`. Return False if it exits or the deadline passes."""
        while self._child.poll() is None:
            if READY in self.output.splitlines():
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.2)
        return False

    def finish(self, deadline: float) -> str:
        """Let the job continue, wait for its exit or the deadline, and return its status."""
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
        """End the job and its process group, if it is still running."""
        if self._child.poll() is None:
            # SIGTERM first: torchrun's workers have groups of their own, so it must end them.
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


class Runner:
    """Runs timed parts alone, and consecutive untimed parts on `workers` processes at once."""

    def __init__(
        self, report: Report, environment: dict[str, str], workers: int, time_factor: float = 1
    ) -> None:
        self._report, self._environment = report, environment
        self._workers, self._time_factor = workers, time_factor
        self._due = time.monotonic()  # when the parts so far must have ended
        self._end = self._due + time_factor * _TOTAL_SECONDS
        self._processes: list[Process] = []
        self._prestarted: dict[tuple[str, str], Process] = {}

    def run(self, parts: Sequence[Part]) -> None:
        """Run `parts` in order, adding each job to the report."""
        try:
            for is_timed, group in itertools.groupby(parts, lambda part: part.is_timed):
                if is_timed:
                    for part in group:
                        self._run_alone(part, parts)
                else:
                    self._run_together(list(group), parts)
        finally:
            self._stop()

    def _stop(self) -> None:
        self._end = 0
        for process in self._processes:
            process.kill()

    def _next_deadline(self, seconds: float) -> float:
        """Return the deadline of a part of `seconds`, which inherits earlier parts' spare time."""
        self._due = max(self._due, time.monotonic()) + self._time_factor * seconds
        return min(self._end, self._due)

    def _start(self, job: Job) -> Process:
        self._processes.append(process := Process(job, self._environment))
        return process

    def _start_waiting_jobs(self, parts: Sequence[Part]) -> None:
        for part in parts:
            for job in part.jobs:
                if job.waits and (part.name, job.name) not in self._prestarted:
                    self._prestarted[part.name, job.name] = self._start(job)

    def _run_alone(self, part: Part, parts: Sequence[Part]) -> None:
        jobs = list(part.jobs)
        if any(job.waits for job in jobs):
            self._start_waiting_jobs(parts)
            latest = self._end - self._time_factor * part.seconds / 2
            for job in part.jobs:
                # Nothing is timed while another job compiles, so one that is late is ended.
                if job.waits and not self._prestarted[part.name, job.name].wait_until_ready(latest):
                    self._run_job(part, job, deadline=0)
                    jobs.remove(job)
        deadline = self._next_deadline(part.seconds)
        for job in jobs:
            self._run_job(part, job, deadline)

    def _run_together(self, group: Sequence[Part], parts: Sequence[Part]) -> None:
        if self._workers > 1:
            self._start_waiting_jobs(parts)
        deadline = self._next_deadline(max(part.seconds for part in group))
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                futures = [
                    pool.submit(self._run_job, part, job, deadline)
                    for part in group
                    for job in part.jobs
                ]
                for future in futures:
                    future.result()
            except BaseException:
                self._stop()  # or leaving the pool would wait for them
                raise

    def _run_job(self, part: Part, job: Job, deadline: float) -> None:
        process = self._prestarted.get((part.name, job.name))
        if process is None and time.monotonic() >= min(deadline, self._end):
            self._report.add(part.name, job.name, "NOT STARTED", 0, "")
            return
        process = process or self._start(job)
        status = process.finish(deadline)
        seconds = time.monotonic() - process.started
        self._report.add(part.name, job.name, status, seconds, process.output)


@contextlib.contextmanager
def _environment(kit: Path, device: str) -> Iterator[dict[str, str]]:
    """Yield the jobs' environment, with the kit's wheels installed in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="detkit-gpu-check-") as work:
        # The checkout comes first, so that a change to it needs no new kit.
        path = [str(ROOT), str(ROOT / "tools")]
        variables = {"GPU_CHECK_WORK": work, "GPU_CHECK_KIT": str(kit), "GPU_CHECK_DEVICE": device}
        if wheels := sorted(kit.glob("wheels/*.whl")):
            path.append(f"{work}/site")
            install = ["install", "-qq", "--no-index", "--no-deps", "--target", path[-1]]
            subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
            variables["HF_HUB_OFFLINE"] = "1"
        variables |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
        variables |= {"DETKIT_KERNELS": "native"}  # or torchvision's kernels could pass instead
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        threads = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "6"}  # jobs share cores
        yield threads | dict(os.environ) | variables


def _count_gpus() -> int:
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(count, stdout=subprocess.PIPE, check=True).stdout)


def main(arguments: Sequence[str], usage: str) -> int:
    """Run the check. Return 0 if no job failed, 1 if one did, and 2 for invalid arguments."""
    defaults = {"report": "runs/gpu", "device": "cuda", "kit": str(KIT), "parts": ""}
    given = dict(argument.partition("=")[::2] for argument in arguments)
    options, known = defaults | given, [part.name for part in plan.parts(0)]
    selected = options["parts"].split(",") if options["parts"] else known
    if given.keys() - defaults or set(selected) - set(known) or options["device"] not in _DEVICES:
        print(f"{usage}\ndevice is cuda or cpu. The parts are {', '.join(known)}.", file=sys.stderr)
        return 2
    kit, is_gpu = Path(options["kit"]).resolve(), options["device"] == "cuda"
    if "kit" in given and not (kit / "wheels").is_dir():
        print(f"{kit} is not a kit. `make gpu-kit` packs one.", file=sys.stderr)
        return 2
    gpus = _count_gpus() if is_gpu else 0
    if is_gpu and not gpus:
        print("PyTorch finds no CUDA GPU. device=cpu rehearses the check.", file=sys.stderr)
        return 2

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended too
    report, workers = Report(Path(options["report"])), max(1, len(os.sched_getaffinity(0)) * 2 // 3)
    with _environment(kit, options["device"]) as environment:
        runner = Runner(report, environment, workers, 1 if is_gpu else _REHEARSAL_FACTOR)
        runner.run([part for part in plan.parts(gpus) if part.name in selected])
    return 0 if report.close() else 1
