"""The `eval` command: scores a checkpoint, or a COCO results file from any framework."""

import logging
from pathlib import Path
from typing import Any

from detkit.commands.output import choose_output, guard_files, is_run
from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.data.checks.problems import Problems
from detkit.data.classes import remap_classes
from detkit.data.formats.coco_results import mentions_keypoints, read_results, with_original_ids
from detkit.data.keypoints import remap_keypoints
from detkit.data.loading import load_evaluation_data
from detkit.data.split import Split
from detkit.errors import InputError
from detkit.evaluation.evaluator import predict_split
from detkit.evaluation.metrics import find_tasks, score
from detkit.evaluation.table import print_metrics
from detkit.inference.loading import load_runner
from detkit.inference.runners import with_tiles
from detkit.reports.evaluation import write_evaluation_report
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import choose_device
from detkit.utils.distributed import ProcessGroup, join_process_group
from detkit.utils.files import make_folder, write_json

log = logging.getLogger(__name__)

_FILES = ("results.json", "metrics.json", "report.html")


def evaluate(config: Config) -> dict[str, Any]:
    """Score `checkpoint` or `predictions`, write the results, and return the metrics by task.

    A test split without labels gives no metrics.
    """
    if "data.test.annotations" in config.user and "data.val.annotations" not in config.user:
        config.user.setdefault("data.split", "test")
    settings = config.settings()
    if bool(settings.checkpoint) == bool(settings.predictions):
        raise InputError("Say what to score: either checkpoint=FILE or predictions=FILE.")
    folder = choose_output(settings, "eval")
    if is_run(folder):
        raise InputError(
            f"output_dir={folder} holds a training run, whose metrics.json would be lost. "
            f"Choose another, such as {folder / 'eval'}."
        )
    guard_files(config, *(folder / name for name in _FILES))
    if settings.predictions:
        problems, path = Problems(), Path(settings.predictions).expanduser()
        split = load_evaluation_data(
            settings.data, "optional", problems, None, mentions_keypoints(path)
        )
        split = remap_keypoints(split, settings.model.keypoint_head, None, problems)
        problems.announce()
        results = read_results(path, split)
        return _score_and_write(split, results, False, settings, folder)
    with join_process_group(choose_device(settings.device)) as group:
        split, results, settings = _predict(config, group)
        has_masks = settings.model.mask_head.enabled
        return group.on_main(lambda: _score_and_write(split, results, has_masks, settings, folder))


def _predict(config: Config, group: ProcessGroup) -> tuple[Split, list[dict[str, Any]], Settings]:
    runner, settings, classes, held_out = load_runner(
        config.user["checkpoint"], config.user, config.sources
    )
    problems, head = Problems(), settings.model.keypoint_head
    split = load_evaluation_data(settings.data, "headers", problems, held_out, head.enabled)
    split = remap_keypoints(remap_classes(split, classes, problems), head, head.points, problems)
    problems.announce()
    device = choose_device(settings.device)
    enable_fast_paths(device)
    results, damaged = predict_split(with_tiles(runner, settings), split, settings, device, group)
    if damaged:
        fix = f"AP needs every image. Restore them, or remove them from {split.file}."
        raise InputError("\n".join([*damaged[:10], fix]))
    return split, results, settings


def _score_and_write(
    split: Split, results: list[dict[str, Any]], has_masks: bool, settings: Settings, folder: Path
) -> dict[str, Any]:
    if split.file.resolve() in [(folder / name).resolve() for name in _FILES]:
        raise InputError(f"The results would replace {split.file}. Choose another output_dir.")
    target = make_folder(folder) / "results.json"
    if not (settings.predictions and target.resolve() == Path(settings.predictions).resolve()):
        write_json(target, with_original_ids(results, split))
    if len(split.objects) == 0 and settings.data.split == "test":
        for name in _FILES[1:]:  # stale files would be mistaken for these results' metrics
            (folder / name).unlink(missing_ok=True)
        log.info("%s has no labels, so there is nothing to score. Wrote %s.", split.file, target)
        return {}
    ground_truth = split.to_coco()
    scored = {
        task: score(ground_truth, results, task)
        for task in find_tasks(ground_truth, results, has_masks)
    }
    metrics = {task: result.metrics for task, result in scored.items()}
    write_json(folder / "metrics.json", metrics, indent=2)
    print_metrics(metrics)
    title = str(settings.checkpoint or settings.predictions)
    white_level = settings.preprocess.white_level
    best = write_evaluation_report(
        folder / "report.html", title, split, results, scored, white_level
    )
    log.info(
        "The best F1 of the boxes is %.3f, at predict.score_threshold=%.2f.", best.f1, best.score
    )
    log.info("Wrote metrics.json, results.json and report.html into %s.", folder)
    return metrics
