"""The GPU check's plan: its parts and jobs, their order and their time limits."""

from typing import NamedTuple

RESULT = "RESULT "  # starts a line of a job's output that holds figures, as JSON
READY = "READY"  # a job prints this line, then waits for a line on stdin before it starts timing


class Job(NamedTuple):
    """One Python process. It passes if its status is 0."""

    name: str
    arguments: list[str]
    waits: bool = False  # it compiles beside the untimed parts; any timing comes after them


class Part(NamedTuple):
    """A named group of jobs that share a time limit."""

    name: str
    seconds: int  # the limit on a GPU; time that earlier parts left over is added
    jobs: list[Job]
    is_timed: bool = True  # if so, its jobs run one by one, with nothing beside them


def _job(name: str, function: str, *arguments: object, waits: bool = False) -> Job:
    return Job(name, ["-m", "gpu_kit.jobs", function, *map(str, arguments)], waits)


def _tests(name: str, *arguments: str) -> Job:
    return Job(name, ["-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider", *arguments])


def _ranks(name: str, count: int, *arguments: str) -> Job:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return Job(name, [*launcher, "-m", "gpu_kit.jobs", "distributed", *arguments])


def parts(gpus: int) -> list[Part]:
    """Return the parts for a machine with that many GPUs; for 0, those of the CPU rehearsal."""
    if gpus:
        operators = [
            _tests("kernels", "-m", "gpu", "tests/ops"),
            _tests("streams and graphs", "-m", "gpu", "tests/test_gpu.py", "-k", "not sanitizer"),
            _tests("compute-sanitizer", "-m", "gpu", "tests/test_gpu.py", "-k", "sanitizer"),
        ]
        # NCCL refuses two processes on one GPU, and Gloo does not.
        ranks = [_ranks("NCCL", min(gpus, 2), "nccl")]
        ranks += [_ranks("two processes on one GPU, over Gloo", 2, "gloo")] * (gpus == 1)
    else:
        operators = [_tests("kernels", "tests/ops/test_kernels.py", "tests/test_gpu.py")]
        ranks = [_ranks("Gloo", 2, "gloo")]
    batches = (2, 16) if gpus else (2,)
    precisions = ("bf16", "fp16") if gpus else ("fp32",)
    variants = [_job(f"variants {half + 1} of 2", "variants", half, 2) for half in range(2)]
    compiled = [_job(f"batch {n}", "compiled_speed", n, waits=True) for n in batches]
    if gpus:
        compiled.append(_job("fine-tune", "compiled_fine_tune", waits=True))
        compiled.append(_job("DDP", "compiled_distributed", waits=True))
    return [
        Part("self-test", 50, [_job("doctor", "self_test")]),
        Part("speed", 90, [_job("uncompiled", "speed", *batches)]),
        Part("trainer", 100, [_job("COCO recipe and loader", "trainer")]),
        Part("operators", 200, operators, False),
        Part("fine-tunes", 200, [_job(name, "fine_tune", name) for name in precisions], False),
        Part("models", 200, [_job("resume, eval, predict", "life_cycle"), *variants], False),
        Part("distributed", 200, ranks, False),
        Part("compiled", 80, compiled),
    ]
