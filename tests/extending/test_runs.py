"""A model with a user's head and neck, through every command."""

import csv
import json
import shutil

import pytest
import torch
from PIL import Image

import detkit
from detkit.checkpoint.reading import read_checkpoint
from detkit.cli import main
from detkit.errors import InputError
from tests import runs
from tests.extending import parts
from tests.extending.parts import entry
from tests.tiny import TINY

HEADS = {"tint": entry("Tint"), "echo": entry("Echo")}
CODE = {"model.extra_heads": HEADS, "model.fpn.custom": entry("Neck", extra=1)}


class Stop(detkit.Hook):
    def on_step(self, record):
        if record["step"] == 3:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    return runs.train(shapes, tmp_path_factory.mktemp("extended"), **CODE)


def test_the_losses_are_logged_and_validated(run):
    for file in ("log.jsonl", "validation.jsonl"):
        line = runs.lines(run.output_dir / file)[-1]
        terms = {name: value for name, value in line.items() if name.startswith("loss_")}
        assert terms["loss_tint"] > 0 and terms["loss_square"] > 0
        assert line["loss"] == pytest.approx(sum(terms.values()))
    stored = read_checkpoint(run.best_checkpoint).settings
    assert stored["model.attributes"] == {"tint": ["cool", "warm"]}


def test_it_resumes_exactly(run, shapes, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        runs.train(shapes, tmp_path, [Stop()], **CODE, train__checkpoint_every_steps=2)
    detkit.train(tmp_path / "config.yaml", {"output_dir": tmp_path, "resume": True})
    assert runs.losses(tmp_path) == runs.losses(run.output_dir)


@pytest.mark.parametrize("named", [None, *CODE])
@pytest.mark.parametrize("use", ["predictor", "evaluate", "resume"])
def test_a_checkpoint_alone_imports_nothing(use, named, run, shapes, monkeypatch):
    for name in ("Tint", "Echo", "Neck"):
        monkeypatch.setattr(parts, name, lambda **_: pytest.fail("it was imported"))
    trusted = {named: CODE[named]} if named else {}
    uses = {
        "predictor": lambda: detkit.Predictor(run.best_checkpoint, settings=trusted),
        "evaluate": lambda: detkit.evaluate(run.best_checkpoint, {"data.root": shapes, **trusted}),
        "resume": lambda: detkit.train(
            "quickstart", {"output_dir": run.output_dir, "resume": True, **trusted}
        ),
    }
    with pytest.raises(InputError, match="alone may not import"):
        uses[use]()


@pytest.mark.parametrize("nested", [False, True])
def test_code_hidden_in_the_training_state_is_refused(nested, shapes, tmp_path):
    last = runs.train(shapes, tmp_path).last_checkpoint
    content = torch.load(last, weights_only=True)
    stored = content["training"]["settings"]
    if nested:
        content["training"]["settings"] = {**stored, "model": {"extra_heads": HEADS}}
    else:
        stored["model.extra_heads"] = HEADS
    torch.save(content, last)
    with pytest.raises(InputError, match="alone may not import"):
        detkit.train("quickstart", {"output_dir": tmp_path, "resume": True})


@pytest.mark.parametrize("tile_size", [None, 48])
def test_the_outputs_reach_a_prediction(run, shapes, tile_size):
    predictor = detkit.Predictor(run.best_checkpoint, 0, tile_size=tile_size, settings=CODE)
    whole = predictor(shapes / "images/val_001.jpg")
    for found in (whole, whole.above(float(whole.scores[3])), whole.above(1)):
        assert torch.equal(found.extras["size"], found.labels + 1)
        named = [["cool", "warm"][at] for at in found.extras["odds"].argmax(1)]
        assert [own["tint"] for own in found.attributes] == named


def test_the_outputs_reach_the_files(run, shapes, tmp_path, messages):
    common = [f"checkpoint={run.best_checkpoint}", f"config={run.output_dir / 'config.yaml'}"]
    image = shapes / "images/val_001.jpg"
    words = [f"input={image}", "predict.score_threshold=0", f"output_dir={tmp_path}"]
    assert main(["predict", *common, *words]) == 0
    written = json.loads((tmp_path / "predictions.json").read_text())["annotations"]
    found = detkit.Predictor(run.best_checkpoint, 0, settings=CODE)(image)
    assert [entry["attributes"] for entry in written] == found.attributes
    header, first, *_ = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header[9:16] == ["extra_score", "size", "wide", "'=bad", "tint", "odds_0", "odds_1"]
    own = found.attributes[0]
    cells = [own["score"], own["size"], own["wide"], "", own["tint"], *own["odds"]]
    assert first[9:16] == list(map(str, cells))
    assert "map has 36 values an object, so only predictions.json holds it" in messages()

    assert main(["eval", *common, f"output_dir={tmp_path / 'eval'}"]) == 0
    results = json.loads((tmp_path / "eval/results.json").read_text())
    assert {entry["attributes"]["tint"] for entry in results} <= {"cool", "warm"} and results


@pytest.mark.parametrize("format", ["pt2", "aoti"])
@pytest.mark.slow
def test_it_exports_as_a_program(format, shapes, tmp_path):
    from tests.export.exports import export, open_file

    code = {
        "model.extra_heads": {"tint": entry("Tint")},
        "model.fpn.custom": CODE["model.fpn.custom"],
    }
    best = runs.train(shapes, tmp_path / "run", **code).best_checkpoint
    file = export(best, tmp_path, format, code)
    outputs = open_file(file, format)(Image.open(shapes / "images/val_001.jpg"))
    assert list(outputs)[4:] == ["masks", "extra_tint", "extra_odds"]


def test_what_fits_carries_over_to_a_new_run(run, trained, shapes, tmp_path, messages):
    def start(source, **changes):
        overrides = runs.values(shapes, tmp_path, weights=str(source.best_checkpoint), **changes)
        weights = detkit.load_data("quickstart", overrides).build_model().state_dict()
        stored = read_checkpoint(source.best_checkpoint).weights
        return lambda key: key in weights and torch.equal(weights[key], stored[key])

    tint = "roi_heads.branches.extra_tint.head.out.weight"
    carried = start(run, **CODE)
    assert carried(tint) and carried("neck.body.convs.0.weight")
    assert not start(run, **CODE, model__attributes={"tint": ["a", "cool", "warm"]})(tint)
    assert "The tint head is initialised at random, as its layers differ" in messages()
    assert not start(run, **CODE, model__attributes={"tint": ["warm", "cool"]})(tint)
    assert "as the file has other values for tint" in messages()
    assert start(run, model__fpn__custom=None)("roi_heads.box.fcs.0.weight")
    assert "The tint head is not needed" in messages()
    assert start(trained, **CODE)("roi_heads.box.fcs.0.weight")
    assert messages().count("The neck is initialised at random") == 2
    with pytest.raises(InputError, match=r"alone may not import.*'model\.fpn\.custom=.*=null"):
        start(run)


def test_build_model_takes_the_attributes_of_its_weights(run):
    overrides = {**TINY, **CODE, "weights": str(run.best_checkpoint)}
    model = detkit.build_model("quickstart", overrides, num_classes=3)
    assert model.roi_heads.branches["extra_tint"].attributes == {"tint": ["cool", "warm"]}


def test_code_may_move_and_heads_be_left_out_for_prediction(run, shapes):
    def predict(heads):
        settings = CODE | {"model.extra_heads": heads}
        return detkit.Predictor(run.best_checkpoint, 0, settings=settings)(image)

    image = shapes / "images/val_001.jpg"
    whole, moved = predict(HEADS), predict({"tint": entry("Moved", loss_weight=3)})
    assert list(moved.extras) == ["tint", "odds"]
    assert torch.equal(moved.extras["odds"], whole.extras["odds"])
    assert torch.equal(predict({}).boxes, whole.boxes)
    with pytest.raises(InputError, match="cannot be set"):
        predict({"tint": entry("Tint", attribute="other")})


def test_the_moving_average_keeps_up_with_a_heads_buffers(shapes, tmp_path):
    heads = {"a": entry("Counting")}
    best = runs.train(shapes, tmp_path, model__extra_heads=heads, train__ema=0.9).best_checkpoint
    assert read_checkpoint(best).weights["roi_heads.branches.extra_a.head.steps"] == 4


@pytest.mark.slow
def test_two_processes_train_it_as_one_does(shapes, tmp_path):
    shutil.copytree(shapes, data := tmp_path / "data")
    code = {"model.extra_heads": {"echo": entry("Echo")}, "model.backbone.norm": "frozen"}
    one = runs.arguments(data, tmp_path / "one", **code, train__accumulate=2)
    runs.finish(runs.launch("train", *one))
    runs.finish(runs.launch("train", *runs.arguments(data, tmp_path / "two", **code), processes=2))
    for first, second in zip(*(runs.losses(tmp_path / n) for n in ("one", "two")), strict=True):
        assert second == pytest.approx(first, rel=1e-3)
