"""The kit's packer: wheels, a backbone's ImageNet weights and any small real data sets."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_kit import BACKBONE, MACHINE_PACKAGES, MACHINE_PYTHON, ROOT

LIMIT_BYTES = 64 << 20  # of the kit and the repository together
_REAL_SETS = ("nuts", "coco_tiny")
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + ["manylinux2014_x86_64"]


def pack(kit: Path) -> None:
    """Replace the folder `kit`. Exits with a message, and leaves no kit, if it is too large."""
    if kit.exists() and not (kit / "wheels").is_dir():
        sys.exit(f"{kit} exists and is not a kit. Name another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "kit")
        _add_wheels(new / "wheels")
        _add_weights(new / f"{BACKBONE}.safetensors")
        if real := os.environ.get("DETKIT_REAL_DATA"):
            for name in _REAL_SETS:
                shutil.copytree(Path(real, "data", name), new / "data" / name)
        shutil.rmtree(kit, ignore_errors=True)
        total = check_size([*new.rglob("*"), *_repository_files()])
        shutil.move(new, kit)
    print(f"Packed {kit}. With the repository it takes {total / 2**20:.1f} MiB.")


def check_size(paths: Iterable[Path]) -> int:
    """Return the bytes in `paths`, or exit with the largest files if they reach the limit."""
    sizes = sorted(((path.stat().st_size, path) for path in paths if path.is_file()), reverse=True)
    total = sum(size for size, _ in sizes)
    if total >= LIMIT_BYTES:
        largest = ", ".join(f"{path.name} ({size / 2**20:.1f})" for size, path in sizes[:5])
        sys.exit(
            f"The kit and the repository take {total / 2**20:.1f} MiB, and must stay under "
            f"{LIMIT_BYTES >> 20}. The largest files are {largest}."
        )
    return total


def missing_packages() -> list[str]:
    """Return detkit's dependencies, direct or not, that the machine's packages do not bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    present = _closure(MACHINE_PACKAGES, skipped=set())
    # pydantic needs a newer release of this one than torch does.
    return sorted(_closure(project["dependencies"], skipped=present - {"typing-extensions"}))


def _closure(requirements: Iterable[str], skipped: set[str]) -> set[str]:
    found: set[str] = set()
    pending = list(requirements)
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and name not in found | skipped:
            found.add(name)
            pending += metadata.requires(name) or []
    return found


def _add_wheels(folder: Path) -> None:
    """Add the versions that are installed here, which are the ones that the tests ran on."""
    pure: list[str] = []
    compiled: list[str] = []
    for name in missing_packages():
        installed = metadata.distribution(name)
        is_pure = "-none-any" in (installed.read_text("WHEEL") or "-none-any")
        (pure if is_pure else compiled).append(f"{name}=={installed.version}")
    # `pip wheel` also builds those that are published as source alone, such as Hydra's antlr4.
    _pip("wheel", "--wheel-dir", folder, *pure, ROOT)
    target = [f"--python-version={MACHINE_PYTHON}", *(f"--platform={tag}" for tag in _PLATFORMS)]
    _pip("download", "--dest", folder, "--only-binary=:all:", *target, *compiled)


def _pip(command: str, *arguments: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", command, "-qq", "--no-deps", *arguments], check=True
    )


def _add_weights(path: Path) -> None:
    """Save the backbone in float16 and without its classifier, which halves the file."""
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model(BACKBONE, pretrained=True, num_classes=0).half().state_dict(), path)


def _repository_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [ROOT / name for name in listed.split("\0")]
