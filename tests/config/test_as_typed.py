"""Text stays as it was typed, in a file and on the command line."""

import pytest

from detkit.config import schema
from detkit.config.arguments import parse_arguments, parse_value
from detkit.config.compose import Config
from detkit.config.sweep_grammar import expand_arguments
from detkit.errors import InputError

# fmt: off
LOOKALIKES = [
    "007", "010", "0x1F", "0b11", "1e3", "1.10", "1.0", "1_000", "+5", "12:30", "2024-01-05",
    ".inf", "nan", "yes", "No", "on", "OFF", "true", "False",
]
# fmt: on
NAMES = [*LOOKALIKES, "null", "~"]


@pytest.fixture
def from_file(tmp_path):
    def read(text):
        (tmp_path / "my.yaml").write_text(text, "utf-8")
        return schema.flatten(Config(tmp_path / "my.yaml").settings())

    return read


def from_arguments(*arguments):
    return schema.flatten(Config(None, parse_arguments(arguments)).settings())


@pytest.mark.parametrize("key", ["class_names", "model.keypoint_head.names"])
def test_names_that_look_like_other_types(from_file, key):
    assert from_file(f"{key}: [{', '.join(NAMES)}]")[key] == NAMES
    assert from_arguments(f"{key}=[{','.join(NAMES)}]")[key] == NAMES


@pytest.mark.parametrize("text", LOOKALIKES)
def test_paths_that_look_like_other_types(from_file, text):
    found = from_file(f"output_dir: {text}\ndata:\n  root: {text}\ninput: ${{data.root}}/a")
    assert (found["output_dir"], found["data.root"], found["input"]) == (text, text, f"{text}/a")
    assert from_arguments(f"output_dir={text}")["output_dir"] == text


def test_nested_names_aliases_and_merges(from_file):
    found = from_file(
        """
        model.keypoint_head: {names: &names [01, no], edges: [*names]}
        model.attributes: {on: [007, yes], size: [2.0, '3.0'], age: null}
        data:
          train: &train {images: 2024_01}
          val: {<<: *train, annotations: 1e3}
        """
    )
    assert found["model.keypoint_head.edges"] == [["01", "no"]]
    assert found["model.attributes"] == {"on": ["007", "yes"], "size": ["2", "3.0"], "age": None}
    assert (found["data.val.images"], found["data.val.annotations"]) == ("2024_01", "1e3")


def test_null_and_switches_keep_their_meaning(from_file):
    found = from_file("weights: null\nclass_names: ~\nmodel.backbone.pretrained: no\nresume: on")
    assert [found[key] for key in ("weights", "class_names")] == [None, None]
    assert (found["model.backbone.pretrained"], found["resume"]) == (False, True)


def test_an_included_file_may_be_named_like_a_number(from_file, tmp_path):
    (tmp_path / "007.yaml").write_text("seed: 3")
    assert from_file("defaults: [007]")["seed"] == 3


def test_octal_and_base_60_elsewhere_are_reported(from_file, messages):
    from_file("seed: 010\ntrain.hooks: [{_target_: a.B, at: 12:30}]\noptim.lr: 0.01")
    assert "reads 010 in seed as the number 8" in messages()
    assert "reads 12:30 in train.hooks.at as the number 750" in messages()
    assert "optim.lr" not in messages()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("[café,thé]", ["café", "thé"]),
        ("[细胞, 核 ]", ["细胞", "核"]),
        ("[nut (raw),fig]", ["nut (raw)", "fig"]),
        ("[nut (raw, salted),int(3)]", ["nut (raw, salted)", "int(3)"]),
        ("[men's,women's,5\" nail]", ["men's", "women's", '5" nail']),
        ("[R&D,#1,a=b,<5mm,ok!,a;b,x [y]]", ["R&D", "#1", "a=b", "<5mm", "ok!", "a;b", "x [y]"]),
        ("['a, b',\"c]\",'it\\'s']", ["a, b", "c]", "it's"]),
        ("[a\\,b,nut\\ \\(raw\\),é\\,è]", ["a,b", "nut (raw)", "é,è"]),
    ],
)
def test_any_name_on_the_command_line(text, names):
    assert from_arguments(f"class_names={text}")["class_names"] == names


def test_any_text_in_nested_values():
    found = from_arguments(
        "model.keypoint_head.edges=[[tête,'a,]'],[01,pied (g)]]",
        "model.attributes={état:[mûr,1.10],âge:null}",
        "train.hooks=[{_target_:a.B,title:café (1),every:5}]",
    )
    assert found["model.keypoint_head.edges"] == [["tête", "a,]"], ["01", "pied (g)"]]
    assert found["model.attributes"] == {"état": ["mûr", "1.10"], "âge": None}
    assert found["train.hooks"] == [{"_target_": "a.B", "title": "café (1)", "every": 5}]


def test_a_sweep_keeps_names_too():
    found = expand_arguments(["class_names=[1.10,b],[é,c (d)]"])
    assert found == {"class_names": [["1.10", "b"], ["é", "c (d)"]]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[é,b", "not closed"), ("[a (x,b]", "not closed"), ("[é,,b]", "empty"), ("[é]x", "follows")],
)
def test_a_malformed_list_names_its_cause(text, cause):
    with pytest.raises(InputError, match=f"class_names=.*{cause}"):
        parse_arguments([f"class_names={text}"])


def test_every_key_that_holds_a_list_takes_one_as_typed():
    lists = {name: key.default for name, key in schema.keys().items() if type(key.default) is list}
    assert {name: parse_value(name, str(value)) for name, value in lists.items()} == lists
    assert parse_value("sets", "[data/a,2024]") == ["data/a", "2024"]


@pytest.mark.parametrize("key", ["model.backbone.pretrained", "model.foundation.pretrained"])
def test_a_key_that_takes_a_file_or_a_switch_reads_true_and_false(key):
    assert [parse_value(key, text) for text in ("true", "false", "a.pt")] == [True, False, "a.pt"]
