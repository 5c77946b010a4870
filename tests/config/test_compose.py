import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

from detkit.config import presets, schema
from detkit.config.arguments import parse_arguments
from detkit.config.compose import Config
from detkit.errors import InputError


def typed(*arguments):
    return Config(None, parse_arguments(arguments)).settings()


def from_file(tmp_path, text, *arguments, encoding="utf-8"):
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    return typed(f"config={tmp_path / 'my.yaml'}", *arguments)


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_holds_known_keys_and_says_what_it_is_for(name):
    assert presets.compose(name).keys() <= schema.keys().keys()
    assert Config(name).settings().train.batch_size > 0
    assert presets.describe(name).endswith(".")


def test_every_key_has_a_description():
    assert [key for key, known in schema.keys().items() if not known.description] == []


@pytest.mark.parametrize(
    "path",
    [
        "my data/set (1), [b]",
        "données/été",
        "a=b/c",
        "2024_01",
        "1e3",
        "true",
        "C:\\a\\b",
        "${x}",
        "*.jpg",
    ],
)
def test_paths_need_no_inner_quotes(path):
    assert typed(f"data.root={path}").data.root == path
    assert typed(f"output_dir='{path}'").output_dir == path


def test_values_are_parsed_as_hydra_does():
    settings = typed(
        "model.anchors.aspect_ratios=[0.1, 0.2,1,10]",
        "+optim.lr=1e-3",
        "preprocess.short_side=null",
        "model.backbone.pretrained=False",
        "--local-rank=0",
    )
    assert settings.model.anchors.aspect_ratios == [0.1, 0.2, 1, 10]
    assert (settings.optim.lr, settings.preprocess.short_side) == (1e-3, None)
    assert settings.model.backbone.pretrained is False


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.max_minuts=5", "'train.max_minuts'. Did you mean 'train.max_minutes'"),
        ("batch_size=5", "Did you mean 'train.batch_size'"),
        ("confg=finetune", "Did you mean 'config'"),
        ("config=finetune_light", "Did you mean 'finetune_lite'"),
        ("config=some/where.yaml", "no config file some/where.yaml"),
        ("backbone=resnet19", "Did you mean 'resnet18'"),
        ("model.num_classes=3", "follows from the data"),
        ("train=3", "is a section"),
        ("train.batch_size=0", "train.batch_size=0: should be greater than 0"),
        ("train.batch_size=two", "train.batch_size=two"),
        ("optim.lr=nan", "optim.lr"),
        ("model.anchors.sizes=[32,64]", "one list for each level"),
        ("model.anchors.aspect_ratios=[]", "model.anchors.aspect_ratios"),
        ("model.anchors.aspect_ratios=0.5,1", "A list is written"),
        ("--resume", "resume=value"),
        ("data.root=", "has no value"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(argument, message):
    with pytest.raises(InputError) as caught:
        typed(argument)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "start",
    [
        "defaults: [finetune_lite]",
        "defaults:\n  - /finetune_lite\n  - _self_",
        "# @package _global_\ndefaults:\n  - config: finetune_lite",
        "config: finetune_lite",
    ],
)
def test_a_file_starts_from_a_preset_and_the_command_line_wins(tmp_path, start):
    text = f"{start}\nseed: 3\noptim.momentum: 0.8\ntrain:\n  batch_size: 6\n"
    text += "data:\noutput_dir: 2024_01"
    settings = from_file(tmp_path, text, "seed=4")
    assert settings.model.backbone.name == "resnet18.a1_in1k"
    assert (settings.seed, settings.optim.momentum, settings.train.batch_size) == (4, 0.8, 6)
    assert settings.output_dir == "2024_01"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert from_file(tmp_path, "data:\r\n  root: D:\\é\r\n", encoding=encoding).data.root == "D:\\é"


def test_a_file_starts_from_another_and_picks_a_group(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [finetune_lite]\nseed: 9")
    settings = from_file(tmp_path, "defaults: [base, {override /backbone: resnet50}]")
    assert (settings.seed, settings.model.fpn.channels) == (9, 64)
    assert settings.model.backbone.name == "resnet50.a1_in1k"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epoch: 3", "Did you mean 'train.epochs'"),
        ("defaults: [finetun]", "Did you mean 'finetune'"),
        ("train:\n  epochs: -1", "train.epochs=-1"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("a: [1\nb: 2", "line 2"),
        ('data:\n  root: "C:\\Users\\x"', "single quotes"),
        ("- 1", "must hold keys"),
        ("", "must hold keys"),
        ("seed: ${nothing}", "nothing"),
        ("defaults: [my]", "cycle"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_a_file_name_the_file(tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        from_file(tmp_path, text)
    assert "my.yaml" in str(caught.value) and message in str(caught.value)


def test_a_limit_on_the_length_replaces_the_presets():
    train = typed("config=mask_rcnn_r50_fpn_1x", "train.epochs=2").train
    assert (train.epochs, train.max_steps) == (2, None)


def test_a_command_refuses_what_it_would_ignore_unless_a_file_says_it(tmp_path):
    with pytest.raises(InputError, match="train has no use for checkpoint"):
        Config(None, {"checkpoint": "a.pt"}).restrict("train", ("seed",))
    (tmp_path / "my.yaml").write_text("checkpoint: a.pt\nseed: 2")
    config = Config(tmp_path / "my.yaml")
    config.restrict("train", ("seed",))
    assert config.user == {"seed": 2}


def test_it_works_inside_a_program_that_uses_hydra(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert Config("finetune_lite").settings().train.batch_size > 0
        assert hydra.compose("theirs").answer == 42
    assert not GlobalHydra.instance().is_initialized()


def test_a_swapped_option_leaves_nothing_behind():
    assert Config("mask_rcnn_r50_fpn_100ep_lsj").settings().data.crop_size == 1024
    swapped = Config("mask_rcnn_r50_fpn_100ep_lsj", {"augment": "multiscale"}).settings()
    assert swapped.data.crop_size is None and swapped.preprocess.max_long_side != 1024
