import csv
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import detkit
from detkit.checkpoint.format import save_checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from detkit.cli.commands import COMMANDS
from detkit.structures import Category
from tests.evaluation.test_metrics import raw_pycocotools
from tests.runs import ROOT, arguments, snapshot


def load(path):
    return json.loads(path.read_text())


def run(command, **values):
    return main([command, *(f"{key.replace('__', '.')}={value}" for key, value in values.items())])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_torch(command):
    tool = [sys.executable, "-X", "importtime", ROOT / f"tools/{command}.py", "--help"]
    done = subprocess.run(tool, capture_output=True, text=True, check=True)
    assert f"detkit {command}" in done.stdout and "pydantic" in done.stderr
    assert " torch\n" not in done.stderr


def test_help_lists_presets_and_keys(capsys):
    assert main(["train", "-h"]) == 0
    assert "finetune_lite" in capsys.readouterr().out
    assert main(["predict", "--help"]) == 0
    text = capsys.readouterr().out
    assert "predict.score_threshold=0.5" in text and "optim.lr" not in text


def test_mistakes_give_status_2_and_name_their_cause(trained, shapes, tmp_path, messages, caplog):
    broken = shutil.copytree(shapes, tmp_path / "broken")
    (broken / "train.json").write_text((shapes / "train.json").read_text()[:500])
    (tmp_path / "cut.pt").write_bytes(trained.best_checkpoint.read_bytes()[:5000])
    best, out = f"checkpoint={trained.best_checkpoint}", tmp_path / "out"
    for words, cause in [
        (["train", *arguments(tmp_path / "missing", out)], "missing"),
        (["train", *arguments(broken, out)], "train.json"),
        (["train", "config=finetune_lit"], "finetune_lite"),
        (["train", "config=finetune_lite"], "data.root"),
        (["train", "resume=true"], "output_dir"),
        (["train", *arguments(shapes, tmp_path / "cut.pt/run")], "cut.pt"),
        (["eval", f"checkpoint={tmp_path / 'cut.pt'}", f"data.root={shapes}"], "cut.pt"),
        (["eval", f"data.root={shapes}"], "checkpoint=FILE"),
        (["eval", best], "data.root"),
        (["eval", best, f"data.root={shapes}", f"output_dir={trained.output_dir}"], "training run"),
        (["predict", best, f"input={tmp_path / 'none*.jpg'}"], "none*.jpg"),
        (["predict", best, f"input={shapes}", "optim.lr=1"], "optim.lr"),
        (["trian"], "'train'"),
    ]:
        caplog.clear()
        assert main(words) == 2, words
        assert cause in messages()
    assert not out.exists()


def test_eval_repeats_training_and_pycocotools_confirms_it(trained, shapes, tmp_path, messages):
    assert (
        run(
            "eval", checkpoint=trained.best_checkpoint, data__root=shapes, output_dir=tmp_path / "a"
        )
        == 0
    )
    assert load(tmp_path / "a/metrics.json") == trained.metrics and "triangle" in messages()
    for task in ("bbox", "segm"):
        confirmed = raw_pycocotools(
            load(shapes / "val.json"), load(tmp_path / "a/results.json"), task
        )
        assert trained.metrics[task]["AP"] == pytest.approx(confirmed[0], abs=1e-9)
    lone = shutil.copy(shapes / "val.json", tmp_path)
    given = {"predictions": tmp_path / "a/results.json", "data__val__annotations": lone}
    assert run("eval", **given, output_dir=tmp_path / "b") == 0
    assert load(tmp_path / "b/metrics.json") == trained.metrics


def test_eval_uses_the_files_own_ids_and_ignores_the_display_threshold(trained, shapes, tmp_path):
    content = load(shapes / "val.json")
    for entry in content["categories"] + content["images"]:
        entry["id"] = 30 - 10 * entry["id"] if "name" in entry else f"image {entry['id']}"
    for entry in content["annotations"]:
        entry.update(
            category_id=30 - 10 * entry["category_id"], image_id=f"image {entry['image_id']}"
        )
    (tmp_path / "other.json").write_text(json.dumps(content))
    data = {"data.val.annotations": tmp_path / "other.json", "data.val.images": shapes / "images"}
    changes = {"predict.score_threshold": 0.99, "output_dir": tmp_path}
    assert detkit.evaluate(trained.best_checkpoint, data | changes) == trained.metrics
    confirmed = raw_pycocotools(content, load(tmp_path / "results.json"), "bbox")
    assert trained.metrics["bbox"]["AP"] == pytest.approx(confirmed[0])


def test_a_test_split_without_labels_gets_results_alone(trained, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "test.json").write_text(json.dumps({"images": load(shapes / "val.json")["images"]}))
    changes = {"data__root": root, "data__split": "test", "output_dir": tmp_path / "out"}
    assert run("eval", checkpoint=trained.best_checkpoint, **changes) == 0
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["results.json"]
    assert {entry["category_id"] for entry in load(tmp_path / "out/results.json")} == {1, 2, 3}


def test_predict_goes_on_past_a_damaged_file_and_never_touches_its_input(
    trained, shapes, tmp_path, messages
):
    folder = tmp_path / "my photos (1), [é]"
    (folder / "deep").mkdir(parents=True)
    photo = Image.open(shapes / "images/val_001.jpg")
    for name in ("a.jpg", "a.png", "deep/a.JPG"):
        photo.save(folder / name)
    (folder / "bad.jpg").write_text("no image")
    (folder / "phone.HEIC").write_text("")
    before = snapshot(folder)
    given = {"checkpoint": trained.best_checkpoint, "predict__score_threshold": 0.1}
    for _ in range(2):
        assert run("predict", **given, input=folder, output_dir=folder) == 0
    assert run("predict", **given, input=folder / "*.png", output_dir=tmp_path / "few") == 0
    assert (
        "phone.HEIC" in messages() and len(load(tmp_path / "few/predictions.json")["images"]) == 1
    )
    assert "bad.jpg" in messages() and before.items() <= snapshot(folder).items()
    content = load(folder / "predictions.json")
    assert [image["file_name"] for image in content["images"]] == ["a.jpg", "a.png", "deep/a.JPG"]
    assert len(list((folder / "pictures").rglob("*.jpg"))) == 3
    assert all(e["score"] > 0.1 and "counts" in e["segmentation"] for e in content["annotations"])
    assert len((folder / "predictions.csv").read_text().splitlines()) == 1 + len(
        content["annotations"]
    )


def test_predictions_can_be_scored_and_trained_on(trained, shapes, tmp_path):
    given = {"checkpoint": trained.best_checkpoint, "predict__score_threshold": 0.05}
    given["predict__empty_masks"] = "keep"  # as `eval` does
    assert (
        run("predict", **given, input=shapes / "images/val_*.jpg", output_dir=tmp_path / "p") == 0
    )
    scored = {"predictions": tmp_path / "p/predictions.json", "data.root": shapes}
    assert detkit.evaluate(None, {**scored, "output_dir": tmp_path / "e"}) == trained.metrics
    assert main(["train", *arguments(tmp_path / "p", tmp_path / "run", train__max_steps=1)]) == 0


def test_users_text_stays_text_in_the_table(trained, shapes, tmp_path):
    checkpoint = read_checkpoint(trained.best_checkpoint)
    names = [Category(id, f'=SUM(A{id}), "é"') for id in (1, 2, 3)]
    save_checkpoint(tmp_path / "model.pt", checkpoint._replace(classes=names))
    image = shutil.copy(shapes / "images/val_001.jpg", tmp_path / "@a.jpg")
    given = {"checkpoint": tmp_path / "model.pt", "predict__score_threshold": 0.1}
    assert run("predict", **given, input=image, output_dir=tmp_path) == 0
    row = next(csv.DictReader((tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines()))
    assert (row["image"], row["class"]) == ("'@a.jpg", f'\'=SUM(A{row["category_id"]}), "é"')


def test_check_data_passes_what_it_can_repair_and_reports_the_rest(shapes, tmp_path, messages):
    lone = load(shapes / "train.json")
    lone["annotations"][0].update(id=0, iscrowd=1)
    (tmp_path / "lone.json").write_text(json.dumps(lone))
    assert (
        run(
            "check_data", data__train__annotations=tmp_path / "lone.json", output_dir=tmp_path / "a"
        )
        == 0
    )
    summary = load(tmp_path / "a/summary.json")
    expected = {"images": 12, "objects": len(lone["annotations"]) - 1, "crowds": 1}
    assert expected.items() <= summary["train"].items() and summary["val"] is None
    assert summary["train"]["classes"] == ["circle", "triangle", "star"]
    assert {problem["kind"] for problem in summary["problems"]} == {
        "images_absent",
        "ids_renumbered",
    }

    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "images/val_002.jpg").write_bytes((root / "images/val_002.jpg").read_bytes()[:900])
    assert run("check_data", data__root=root, output_dir=tmp_path / "b") == 2
    assert "val_002.jpg" in messages() and "val_002.jpg" in (tmp_path / "b/report.html").read_text()


def test_no_job_writes_over_its_own_input(trained, shapes, tmp_path):
    (tmp_path / "pictures").mkdir()
    photo = shutil.copy(shapes / "images/val_001.jpg", tmp_path / "pictures")
    labels = shutil.copy(shapes / "val.json", tmp_path / "results.json")
    (tmp_path / "predictions.json").write_text("corrected by hand")
    old = shutil.copytree(trained.output_dir, tmp_path / "old")
    before, given = snapshot(tmp_path), {"checkpoint": old / "best.pt", "output_dir": tmp_path}
    assert run("predict", **given, input=photo) == 2
    assert run("predict", **given, input=shapes, overwrite="false") == 2
    assert run("eval", **given, data__val__annotations=labels, data__val__images=shapes) == 2
    assert (
        main(["train", *arguments(shapes, old, weights=str(old / "best.pt"), overwrite=True)]) == 2
    )
    assert snapshot(tmp_path) == before
    (tmp_path / "config.yaml").write_text("seed: 1  # mine")
    assert main(["train", *arguments(shapes, tmp_path, resume=True, train__max_steps=1)]) == 0
    assert (tmp_path / "config.original.yaml").read_text() == "seed: 1  # mine"
