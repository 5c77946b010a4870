"""Whole runs with a user's own backbone, a plain ViT and C4."""

import json
import re
import shlex

import pytest

import detkit
from detkit.cli import main
from detkit.data.synthetic import generate_shapes
from detkit.errors import InputError
from tests import runs
from tests.export.exports import assert_same_detections, export, open_file, predictor, scene
from tests.models import networks

OWN = {"model.backbone.custom": networks.custom(width=12), "model.anchors.sizes": "auto"}
VIT = {"model.backbone.name": "test_vit"}
C4 = {"model.fpn.enabled": False, "model.anchors.sizes": [[12, 20, 32]]}


@pytest.fixture(scope="module")
def own_run(shapes, tmp_path_factory):
    return runs.train(shapes, tmp_path_factory.mktemp("own"), **OWN)


@pytest.mark.parametrize("use", ["predictor", "evaluate", "weights", "resume"])
def test_a_checkpoint_alone_imports_nothing(use, own_run, shapes, tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(networks, "Ladder", lambda **arguments: built.append(arguments))
    best = own_run.best_checkpoint
    uses = {
        "predictor": lambda: detkit.Predictor(best),
        "evaluate": lambda: detkit.evaluate(best, {"data.root": shapes, "output_dir": tmp_path}),
        "weights": lambda: runs.train(shapes, tmp_path, weights=str(best)),
        "resume": lambda: detkit.train("quickstart", {"output_dir": best.parent, "resume": True}),
    }
    with pytest.raises(InputError, match="a checkpoint alone may not import"):
        uses[use]()
    assert built == []


def test_a_custom_backbone_loads_when_the_user_names_it(own_run, shapes, tmp_path):
    with pytest.raises(InputError) as refusal:
        detkit.Predictor(own_run.best_checkpoint)
    advice = shlex.split(re.search(r"add ('.*'),", str(refusal.value))[1])
    common = [f"checkpoint={own_run.best_checkpoint}", f"data.root={shapes}"]
    config = own_run.output_dir / "config.yaml"
    for number, words in enumerate([advice, [f"config={config}"]]):
        assert main(["eval", *common, *words, f"output_dir={tmp_path}/{number}"]) == 0
        assert json.loads((tmp_path / f"{number}/metrics.json").read_text()) == own_run.metrics
    assert len(detkit.Predictor(own_run.best_checkpoint, 0, settings=OWN)(scene(shapes))) > 0
    detkit.train(config, {"output_dir": own_run.output_dir, "resume": True, "train.max_steps": 5})
    assert runs.losses(own_run.output_dir)[-1]["step"] == 5


def test_a_vit_resumes_with_its_decay_and_may_turn_checkpointing_on(shapes, tmp_path):
    class Stop(Exception):
        pass

    class Stopper(detkit.Hook):
        def on_step(self, record):
            if record["step"] == 3:
                raise Stop

    changes = VIT | {"optim.layer_decay": 0.5, "train.checkpoint_every_steps": 2}
    runs.train(shapes, tmp_path / "whole", **changes)
    with pytest.raises(Stop):
        runs.train(shapes, tmp_path / "parts", [Stopper()], **changes)
    changes |= {"resume": True, "model.backbone.gradient_checkpointing": True}
    with pytest.raises(InputError, match=r"cannot change optim\.layer_decay"):
        runs.train(shapes, tmp_path / "parts", **changes | {"optim.layer_decay": 1})
    runs.train(shapes, tmp_path / "parts", **changes)
    assert runs.losses(tmp_path / "parts") == runs.losses(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        C4 | {"model.mask_head.enabled": False},
        VIT | {"model.backbone.attention_window": 3, "model.fpn.norm": "layer", "optim.lr": 2e-3},
    ],
    ids=["c4", "vit"],
)
def test_the_model_overfits_and_its_onnx_export_agrees(changes, tmp_path):
    shapes = generate_shapes(tmp_path / "shapes", train=4, val=2, size=(64, 96))
    same = {"data.val.annotations": str(shapes / "train.json"), "augment.horizontal_flip": 0}
    run = runs.train(shapes, tmp_path / "run", **changes | same | {"train.max_steps": 250})
    scores = {kind: metrics["AP50"] for kind, metrics in run.metrics.items()}
    assert min(scores.values()) >= 0.9, scores

    path = export(run.best_checkpoint, tmp_path, settings={"input": f"{shapes}/images/train_*"})
    check = json.loads(path.with_name("model.json").read_text())["check"]
    print(scores, check)
    assert check["detections"] >= 4 and check["without_twin"] == 0
    image = scene(shapes, (70, 130))
    assert_same_detections(open_file(path, "onnx")(image), predictor(run.best_checkpoint)(image))
