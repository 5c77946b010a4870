"""The GPU check's report folder. Each job is written as it ends, so an interruption loses none."""

import json
import threading
import time
from pathlib import Path
from typing import Any

from gpu_kit.plan import RESULT

PASSED, SKIPPED = "passed", "skipped"
_TAIL_LINES = 25  # of a failed job, on the screen


class Report:
    """Writes `summary.txt` for people, `results.json` for programs, and all output to `log.txt`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._lock, self._started = folder, threading.Lock(), time.monotonic()
        self._jobs: list[dict[str, Any]] = []
        for name in ("summary.txt", "log.txt"):
            (folder / name).write_bytes(b"")
        self._write_results("unfinished")

    def add(self, part: str, job: str, status: str, seconds: float, output: str) -> None:
        """Record and print a finished job, with the figures from its `RESULT` lines."""
        lines = output.splitlines()
        figures = [json.loads(x.removeprefix(RESULT)) for x in lines if x.startswith(RESULT)]
        title = f"{part}: {job}: {status} in {seconds:.0f} s"
        shown = [", ".join(f"{k} {_show(v)}" for k, v in result.items()) for result in figures]
        entry = {"part": part, "job": job, "status": status, "seconds": round(seconds, 1)}
        with self._lock:
            self._jobs.append(entry | {"figures": figures})
            self._append("log.txt", f"===== {title}\n{output}")
            self._say("\n    ".join([title, *shown]))
            self._write_results("unfinished")
            if status not in (PASSED, SKIPPED):
                print("\n".join(f"    | {line[:200]}" for line in lines[-_TAIL_LINES:]), flush=True)

    def close(self) -> bool:
        """Write the verdict, and return whether nothing failed."""
        statuses = [job["status"] for job in self._jobs]
        passed, skipped = statuses.count(PASSED), statuses.count(SKIPPED)
        verdict = PASSED if passed + skipped == len(statuses) else "FAILED"
        self._say(
            f"The check {verdict} in {time.monotonic() - self._started:.0f} s: {passed} of "
            f"{len(statuses)} jobs passed, and {skipped} were skipped."
        )
        self._write_results(verdict)
        return verdict == PASSED

    def _say(self, text: str) -> None:
        print(text, flush=True)
        self._append("summary.txt", text)

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            print(text, file=file)

    def _write_results(self, verdict: str) -> None:
        partial = self._folder / "results.partial"
        partial.write_text(json.dumps({"verdict": verdict, "jobs": self._jobs}, indent=2))
        partial.replace(self._folder / "results.json")


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
