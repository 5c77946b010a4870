"""The `eval` command: scores a checkpoint, or a COCO results file from any framework."""

import logging
from typing import Any

from detkit.autoconfig.levels import with_levels_for_pictures
from detkit.commands.output import choose_output, is_run, open_output
from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.data.checks.problems import Problems
from detkit.data.classes import remap_classes
from detkit.data.formats.coco_results import mentions_keypoints, read_results
from detkit.data.formats.result_ids import with_original_ids
from detkit.data.keypoints import remap_keypoints
from detkit.data.loading import load_evaluation_data
from detkit.data.pipeline.workers import check_main_guard, count_workers, exit_if_in_worker
from detkit.data.split import Split
from detkit.errors import InputError
from detkit.evaluation.evaluator import predict_split
from detkit.evaluation.metrics import find_tasks, score
from detkit.evaluation.table import print_metrics
from detkit.inference.loading import load_runner
from detkit.inference.runners import full_runner
from detkit.reports.evaluation import write_evaluation_report
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import choose_device
from detkit.utils.distributed import ProcessGroup, join_process_group
from detkit.utils.files import user_path, write_json
from detkit.utils.outputs import OutputFolder

log = logging.getLogger(__name__)

_FILES = ("results.json", "metrics.json", "report.html")
_UNFINISHED = "unfinished_results.json"


def evaluate(config: Config) -> dict[str, Any]:
    """Score `checkpoint` or `predictions`, write the results, and return the metrics by task.

    A test split without labels gives no metrics.
    """
    exit_if_in_worker()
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
    with open_output(config, "eval") as output:
        return _evaluate(config, output)


def _evaluate(config: Config, output: OutputFolder) -> dict[str, Any]:
    settings = config.settings()
    given = settings.predictions and user_path(settings.predictions).resolve()
    names = _FILES[1:] if given == (output.path / _FILES[0]).resolve() else _FILES
    output.check(names)
    if settings.predictions:
        problems, path = Problems(), user_path(settings.predictions)
        split = load_evaluation_data(
            settings.data, "optional", problems, None, mentions_keypoints(path)
        )
        split = remap_keypoints(split, settings.model.keypoint_head, None, problems)
        problems.announce()
        results = read_results(path, split)
        output.protect(split.files)
        if _FILES[0] in names:
            _write_results(output, _FILES[0], results, split)
        settings = with_levels_for_pictures(settings, split)
        return _score_and_write(split, results, False, settings, output)
    check_main_guard(count_workers(settings.data.workers, device := choose_device(settings.device)))
    with join_process_group(device) as group:
        split, results, settings = _predict(config, group, output)
        has_masks = settings.model.mask_head.enabled
        group.on_main(lambda: _write_results(output, _FILES[0], results, split))
        return group.on_main(lambda: _score_and_write(split, results, has_masks, settings, output))


def _predict(
    config: Config, group: ProcessGroup, output: OutputFolder
) -> tuple[Split, list[dict[str, Any]], Settings]:
    runner, settings, classes, held_out = load_runner(
        config.user["checkpoint"], config.user, config.sources
    )
    problems, head = Problems(), settings.model.keypoint_head
    split = load_evaluation_data(settings.data, "headers", problems, held_out, head.enabled)
    split = remap_keypoints(remap_classes(split, classes, problems), head, head.points, problems)
    problems.announce()
    output.protect(split.files)
    output.check([*_FILES, _UNFINISHED])
    device = choose_device(settings.device)
    enable_fast_paths(device)

    def keep(results: list[dict[str, Any]]) -> None:
        if group.is_main and results:
            output.keep_earlier = True  # a whole evaluation is worth more than this part
            _write_results(output, _UNFINISHED, results, split)
            count = len({entry["image_id"] for entry in results})
            log.warning("The detections of %d images are in %s.", count, output.path / _UNFINISHED)

    tiled = full_runner(runner, settings, classes)
    results, damaged = predict_split(tiled, split, settings, device, group, on_stop=keep)
    runner.notices.report()
    if damaged:
        keep(results)
        fix = f"AP needs every image. Restore them, or remove them from {split.file}."
        raise InputError("\n".join([*damaged[:10], fix]))
    return split, results, settings


def _write_results(
    output: OutputFolder, name: str, results: list[dict[str, Any]], split: Split
) -> None:
    with output.replacing(name) as path:
        write_json(path, with_original_ids(results, split))


def _score_and_write(
    split: Split,
    results: list[dict[str, Any]],
    has_masks: bool,
    settings: Settings,
    output: OutputFolder,
) -> dict[str, Any]:
    if len(split.objects) == 0 and settings.data.split == "test":
        target = output.path / _FILES[0]
        log.info("%s has no labels, so there is nothing to score. Wrote %s.", split.file, target)
        return {}
    ground_truth = split.to_coco()
    scored = {
        task: score(ground_truth, results, task)
        for task in find_tasks(ground_truth, results, has_masks)
    }
    metrics = {task: result.metrics for task, result in scored.items()}
    with output.replacing("metrics.json") as path:
        write_json(path, metrics, indent=2)
    print_metrics(metrics)
    title = str(settings.checkpoint or settings.predictions)
    with output.replacing("report.html") as path:
        best = write_evaluation_report(path, title, split, results, scored, settings.preprocess)
    log.info(
        "The best F1 of the boxes is %.3f, at predict.score_threshold=%.2f.", best.f1, best.score
    )
    log.info("Wrote metrics.json, results.json and report.html into %s.", output.path)
    return metrics
