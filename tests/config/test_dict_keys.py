import pytest

from detkit.config.arguments import parse_arguments
from detkit.config.compose import Config
from detkit.errors import InputError

KEY = "model.backbone.custom"
CUSTOM = {"_target_": "a.B", "width": 8, "stem": {"size": 3, "norm": "bn"}}
HEAD = {"_target_": "a.Head", "width": 1}


@pytest.fixture
def base(tmp_path):
    text = f"{KEY}: {CUSTOM}\nmodel.extra_heads: {{one: {HEAD}}}\ntrain.hooks: [{HEAD}]"
    (tmp_path / "base.yaml").write_text(text)
    return tmp_path / "base.yaml"


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("width=32", {"width": 32}),
        ("width=${model.fpn.channels}", {"width": 256}),
        ("depths=[1,2]", {"depths": [1, 2]}),
        ("file=my nets/é (1).pt", {"file": "my nets/é (1).pt"}),
        ("stem.size=7", {"stem": {"size": 7, "norm": "bn"}}),
        ("_target_=c:D", {"_target_": "c:D"}),
    ],
)
def test_an_argument_reaches_inside_a_dict(base, argument, change):
    config = Config(base, parse_arguments([f"{KEY}.{argument}"]))
    assert config.settings().model.backbone.custom == CUSTOM | change


def test_files_and_python_do_too(base):
    nested = {"model": {"backbone": {"custom": {"width": 32}}}}
    for overrides in ({f"{KEY}.width": 32}, nested):
        assert Config(base, overrides).user[KEY] == CUSTOM | {"width": 32}
        base.with_name("top.yaml").write_text(f"{ {'defaults': ['base'], **overrides} }")
        assert Config(base.with_name("top.yaml")).user[KEY] == CUSTOM | {"width": 32}


def test_a_new_target_null_or_an_empty_dict_replaces_the_old_value(base):
    assert Config(base, {KEY: {"_target_": "c.D"}}).user[KEY] == {"_target_": "c.D"}
    assert Config(base, {KEY: None}).user[KEY] is None
    assert Config(base, {"model.extra_heads": {}}).user["model.extra_heads"] == {}


def test_entries_by_name_and_by_index(base):
    arguments = ["model.extra_heads.one.width=2", "model.extra_heads.two={_target_:c.D}"]
    arguments += ["train.hooks.0.width=3", "model.attributes.colour=[red,blue]"]
    settings = Config(base, parse_arguments(arguments)).settings()
    assert settings.model.extra_heads == {"one": HEAD | {"width": 2}, "two": {"_target_": "c.D"}}
    assert settings.train.hooks == [HEAD | {"width": 3}]
    assert settings.model.attributes == {"colour": ["red", "blue"]}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.hooks.1.width=1", "no index"),
        (f"{KEY}.width.more=1", "inside a single value"),
        (f"{KEY}.width=1,2", "add -m"),
        ("model.fpn.custom.width=1", "needs a _target_"),
        ("seed.more=1", "unknown key"),
    ],
)
def test_mistakes(base, argument, message):
    with pytest.raises(InputError, match=message):
        Config(base, parse_arguments([argument]))


def test_a_stored_file_adds_no_code_to_the_users_dict(base):
    """`with_stored_config` lays a config's `user` over a run's `config.yaml` in this way."""
    own = {KEY: None, "train.hooks": [], "model.extra_heads.two._target_": "c.D"}
    config = Config(base, Config(None, own).user)
    assert config.user["model.extra_heads"] == {"two": {"_target_": "c.D"}}
