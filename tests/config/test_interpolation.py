import datetime
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from detkit.config import schema
from detkit.config.arguments import SOURCE, parse_arguments
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.training.run_folder import RunFolder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compose(text, *arguments):
    Path("my.yaml").write_text(f"defaults: [finetune_lite]\n{text}")
    return Config(None, parse_arguments(["config=my.yaml", *arguments]), SOURCE)


def value(key, text, *arguments):
    return schema.flatten(compose(text, *arguments).settings())[key]


def test_a_file_sees_overrides_the_preset_and_the_defaults():
    text = "output_dir: runs/lr_${optim.lr}_s${seed}"
    assert value("output_dir", text) == "runs/lr_0.002_s0"
    assert value("output_dir", text, "optim.lr=3e-3", "seed=7") == "runs/lr_0.003_s7"
    assert "optim.lr" not in compose(text).user


def test_files_see_each_other():
    Path("base.yaml").write_text("seed: 4\noutput_dir: ${data.root}/${seed}")
    Path("top.yaml").write_text("defaults: [base]\ndata: {root: 2024_01}")
    assert Config("top.yaml").settings().output_dir == "2024_01/4"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("output_dir=runs/${seed}", "runs/3"),
        ('output_dir="runs/${seed}"', "runs/3"),
        ("output_dir=${seed}", "3"),
        ("output_dir=a, $b\\c/${x}/${seed}", "a, $b\\c/${x}/3"),
        ("output_dir=\\${seed}", "${seed}"),
        ("output_dir=${config}_${backbone}", "finetune_lite_resnet50"),
        ("output_dir=z${augment.zoom}", "z[0.8, 1.25]"),
        ("output_dir=${oc.env:DETKIT_TEST}/${oc.env:DETKIT_UNSET,b}", "5/b"),
        ("output_dir=${oc.select:nothing,${seed}}", "3"),
        ("model.mask_head.channels=${model.fpn.channels}", 64),
        ("model.mask_head.channels=${..box_head.fc_width}", 256),
        ("train.patience=${oc.decode:${oc.env:DETKIT_TEST}}", 5),
        ("augment.scales=${augment.zoom}", [0.8, 1.25]),
        ("augment.scales=[${augment.zoom[1]},${seed}]", [1.25, 3]),
    ],
)
def test_the_command_line_interpolates(argument, expected, monkeypatch):
    monkeypatch.setenv("DETKIT_TEST", "5")
    key = argument.partition("=")[0]
    assert value(key, "seed: 3", argument, "backbone=resnet50") == expected


def test_now_and_a_programs_own_resolver():
    OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
    try:
        overrides = {"output_dir": "${now:%H-%M}_${twice:${train.batch_size}}"}
        config = Config("finetune_lite", overrides, now=datetime.datetime(2025, 1, 2, 3, 4))
    finally:
        OmegaConf.clear_resolver("twice")
    assert config.user["output_dir"] == "03-04_4"


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("model: {rpn: {samples: '${..fpn.channels}'}}", "model.rpn.samples", 64),
        ("seed: 1\ntrain.patience: ${.seed}", "train.patience", 5),
        ("train.patience: ${.batch_size}", "train.patience", 2),
        ("data: {val: {images: a}, test: '${data.val}'}", "data.test.images", "b"),
        ("data: {test: '${.val}'}", "data.test.images", "b"),
        ("output_dir: a\\${seed}", "output_dir", "a${seed}"),
        ("backbone: ${oc.env:DETKIT_UNSET,resnet50}", "model.backbone.name", "resnet50.a1_in1k"),
    ],
)
def test_relative_references_sections_and_escapes_in_a_file(text, key, expected):
    assert value(key, text, "seed=5", "data.val.images=b") == expected


@pytest.mark.parametrize(
    ("text", "argument", "message"),
    [
        ("data: {root: '???'}", "data.root=a", "my.yaml: data.root is ???"),
        ("data: ???", "data.root=a", "my.yaml: data is ???"),
        ("backbone: ???", "backbone=resnet50", "my.yaml: backbone is ???"),
        (
            "model.backbone.custom: {_target_: a.B, width: '???'}",
            "model.backbone.custom.width=2",
            "my.yaml: model.backbone.custom.width is ???",
        ),
    ],
)
def test_a_missing_value_must_be_filled(text, argument, message):
    compose(text, argument).settings()
    with pytest.raises(InputError) as caught:
        compose(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output_dir: r${preprocess.short_side}", "preprocess.short_side is auto"),
        ("output_dir: ${oc.select:train.epochs,1}", "train.epochs is auto"),
        ("model.rpn.train_proposals: ${model.rpn.test_proposals}", "is auto"),
        ("output_dir: ${optim.lrr}", "Did you mean 'optim.lr'"),
        ("output_dir: ${weights}\nweights: ${output_dir}", "cycle"),
        ("output_dir: ${output_dir}/a", "cycle"),
        ("output_dir: a${optim}", "whole section"),
        ("output_dir: ${oc.env:DETKIT_UNSET}", "'DETKIT_UNSET' not found"),
        ("output_dir: ${nothing:1}", "nothing"),
        ("output_dir: ${seed", "output_dir"),
    ],
)
def test_what_cannot_be_resolved_names_the_file(text, message):
    with pytest.raises(InputError) as caught:
        compose(text)
    assert "my.yaml" in str(caught.value) and message in str(caught.value)


def test_a_misspelt_reference_on_the_command_line_is_refused():
    for argument in ("output_dir=runs/${sede}", "seed=${optim.nothing}", "seed=${x}"):
        with pytest.raises(InputError, match=SOURCE):
            compose("", argument).settings()


def test_a_file_may_pass_on_its_own_auto():
    config = compose("preprocess: {short_side: auto, max_long_side: '${.short_side}'}")
    assert config.user["preprocess.max_long_side"] == "auto"


def test_values_that_change_later_are_never_used_silently(messages):
    config = compose("model.mask_head.channels: ${model.fpn.channels}")
    assert config.settings({"model.fpn.channels": 64}).model.mask_head.channels == 64
    with pytest.raises(InputError, match=r"Add model\.fpn\.channels=16"):
        config.settings({"model.fpn.channels": 16})
    with pytest.raises(InputError, match="comes from the checkpoint"):
        Config(None, {"checkpoint": "a.pt", "output_dir": "${model.fpn.channels}"})
    with pytest.raises(InputError, match="comes from the resumed run"):
        Config(None, {"resume": True, "train.patience": "${train.validations}"})
    assert not messages()
    compose("output_dir: ${optim.lr}", "train.batch_size=8")
    assert "optim.lr=0.002, which training then scales" in messages()
    compose("output_dir: ${optim.lr}", "optim=sgd")
    assert "optim.lr=0.02, which training then scales" in messages()


@pytest.mark.parametrize("path", ["${x}", "a${", "$seed", "a\\${HOME}\\b", "${a:b}", "a,b"])
def test_text_that_names_no_key_stays_as_it_is(path):
    config = compose("output_dir: ${data.root}/out", f"data.root={path}")
    assert config.user["data.root"] == Config(None, {"data.root": path}).user["data.root"] == path
    assert config.user["output_dir"] == f"{path}/out"


def test_existing_paths_and_path_objects_are_literal():
    assert Config(None, {"input": Path("${seed}/a")}).user["input"] == "${seed}/a"
    assert Config(None, {"input": "${seed}/a"}).user["input"] == "0/a"
    Path("${seed}").mkdir()
    assert value("input", "", "input=${seed}/*.jpg") == "${seed}/*.jpg"


def test_values_are_not_resolved_twice():
    first = compose("output_dir: \\${seed}\nclass_names: ['\\${device}']")
    second = Config("finetune_lite", first.user, first.source)
    assert second.user == first.user == {"output_dir": "${seed}", "class_names": ["${device}"]}


@pytest.mark.parametrize("text", ["${seed}", "C:\\a\\${b}", "\\\\${seed}", "tab\t${x}", "a${"])
def test_a_runs_config_is_read_back_unchanged(text):
    hooks = [{"_target_": "a.B", "name": text}]
    settings = schema.to_settings({"data.root": text, "train.hooks": hooks})
    RunFolder(Path()).write_config(settings)
    assert Config("config.yaml").settings() == settings


def test_overrides_cannot_turn_a_stored_interpolation_into_code():
    choices = "${oc.create:{a0: [], a1: [{_target_: a.B}]}}"
    text = f"model.attributes: '{choices}'\ntrain.hooks: "
    text += "${oc.select:model.attributes.a${seed}}"
    Path("config.yaml").write_text(text)
    assert Config("config.yaml").user["train.hooks"] == []
    with pytest.raises(InputError, match="uses code from outside"):
        Config("config.yaml", Config(None, {"seed": 1}).user)
