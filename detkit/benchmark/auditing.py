"""The `audit` suite: how many planted faults an audit finds, and the AP that fixing them gains."""

import collections
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from detkit.benchmark.spoiling import Fault, spoil
from detkit.benchmark.timing import Case
from detkit.commands.audit import audit
from detkit.commands.convert import convert
from detkit.commands.train import train
from detkit.config import schema
from detkit.config.compose import Config, ResolvedValues
from detkit.data.checks.problems import Problems
from detkit.data.formats.json_file import read_json
from detkit.data.loading import read_whole_set
from detkit.data.writers.data_set import DataSetWriter
from detkit.errors import InputError
from detkit.ops.boxes import box_iou
from detkit.utils.files import write_json
from detkit.utils.outputs import OutputFolder

_MINUTES, _SPOILT_SHARE = 5, 0.1
_SAME_LABEL_IOU, _SAME_OBJECT_IOU = 0.98, 0.5


def run_audit(config: Config, folder: Path) -> Iterator[Case]:
    """Spoil, train, audit, fix and train again, on each of `sets` or on `data.root`."""
    settings = config.settings()
    roots: list[Any] = settings.sets or [settings.data.root]
    if not all(roots):
        raise InputError("suite=audit needs data.root=FOLDER, or sets=[FOLDER,...].")
    keys = {k: v for k, v in config.user.items() if k not in ("suite", "sets", "data.root")}
    for number, root in enumerate(roots, 1):
        yield _score(root, {"train.max_minutes": _MINUTES} | keys, folder / f"audit_{number}")


def _score(root: Any, keys: dict[str, Any], folder: Path) -> Case:
    def configured(preset: str | None, values: dict[str, Any], output: str) -> Config:
        return Config(preset, ResolvedValues(values | {"output_dir": str(folder / output)}))

    def trained(data: str) -> Any:
        own = {k: v for k, v in keys.items() if not k.startswith("data.")}
        own |= {"data.root": str(folder / data), "overwrite": True}
        return train(configured("finetune_lite", own, f"{data}_run"))

    settings = configured("finetune_lite", keys | {"data.root": root}, "").settings()
    splits = read_whole_set(settings.data, Problems())
    if "val" not in splits:
        raise InputError(f"suite=audit needs a validation split, which {root} lacks.")
    splits["train"], faults = spoil(splits["train"], _SPOILT_SHARE, settings.seed)
    with OutputFolder(folder / "spoilt", "convert") as output:
        DataSetWriter(splits, output, settings.convert).write()
    names = [own["file_name"] for own in read_json(folder / "spoilt/train.json")["images"]]
    before, spoilt = trained("spoilt"), {"data.root": str(folder / "spoilt")}

    start, own = time.monotonic(), schema.select(keys, ["seed", "device"])
    own |= spoilt | {"checkpoint": str(before.last_checkpoint)}
    suspects = audit(configured(None, own, "audit"))[: len(faults)]
    seconds, fixes = time.monotonic() - start, read_json(folder / "audit/proposals.json")
    hits = find_planted(suspects, [own["split"] for own in fixes], faults, names)

    accepted = [fixes[row] for row, own in hits.items() if own.kind == suspects[row]["kind"]]
    write_json(folder / "fixes.json", accepted)
    convert(configured(None, spoilt | {"convert.fixes": str(folder / "fixes.json")}, "fixed"))
    after = trained("fixed")
    found = collections.Counter(own.kind for own in hits.values())
    planted = collections.Counter(own.kind for own in faults)
    return {
        "name": str(root),
        "seconds": seconds,
        "planted": len(faults),
        "precision": len(hits) / max(1, len(faults)),
        "found": {kind: [found[kind], count] for kind, count in planted.items()},
        "fixed": len(accepted),
        "AP_before": {task: figures["AP"] for task, figures in before.metrics.items()},
        "AP_after": {task: figures["AP"] for task, figures in after.metrics.items()},
    }


def find_planted(
    suspects: Sequence[dict[str, Any]],
    roles: Sequence[str],
    faults: Sequence[Fault],
    names: Sequence[str],
) -> dict[int, Fault]:
    """Return the planted fault that each suspect is, by its rank. A fault counts once.

    `roles` are the suspects' splits, and `names` the training images' file names.
    """
    left, hits = collections.defaultdict(list), {}
    for fault in faults:
        left[names[fault.image], fault.kind == "missing"].append(fault)
    for row, (suspect, role) in enumerate(zip(suspects, roles, strict=False)):
        x, y, width, height = suspect["bbox"]
        box, is_missing = [x, y, x + width, y + height], suspect["kind"] == "missing"
        if role == "train" and (near := left[suspect["image"], is_missing]):
            planted = torch.tensor([own.box.tolist() for own in near])
            iou, best = box_iou(torch.tensor([box]), planted)[0].max(0)
            if iou >= (_SAME_OBJECT_IOU if is_missing else _SAME_LABEL_IOU):
                hits[row] = near.pop(int(best))
    return hits
