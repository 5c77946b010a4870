import pytest

from detkit.config.arguments import parse_arguments
from detkit.config.sweep_grammar import expand_arguments
from detkit.errors import InputError


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("optim.lr=1e-3,3e-3", [1e-3, 3e-3]),
        ("seed=range(0,3)", [0, 1, 2]),
        ("seed=sort(choice(2,1))", [1, 2]),
        ("seed=4", [4]),
        ("train.patience=null,2", [None, 2]),
        ("augment.zoom=[1,1],[0.5,2]", [[1, 1], [0.5, 2]]),
        ("model.anchors.sizes=[[8],[16]]", [[[8], [16]]]),
        ("model.backbone.custom={_target_:a.B},null", [{"_target_": "a.B"}, None]),
        ("model.backbone.custom.width=8,16", [8, 16]),
        ("model.backbone.pretrained=true,false,a.pt", [True, False, "a.pt"]),
        ("config=quickstart,finetune_lite", ["quickstart", "finetune_lite"]),
        ("backbone=glob(resnet*)", ["resnet18", "resnet50"]),
        ("data.root=choice(2024_01, été)", ["2024_01", "été"]),
        ("data.root='a,b',c\\,d,e (1, 2),C:\\f", ["a,b", "c,d", "e (1, 2)", "C:\\f"]),
        ("data.root=${oc.env:A,b}", ["${oc.env:A,b}"]),
        ("output_dir=a,b", ["a,b"]),
    ],
)
def test_values(argument, values):
    assert list(expand_arguments([argument]).values()) == [values]


def test_an_existing_path_is_one_value(tmp_path):
    (path := tmp_path / "a, b").mkdir()
    assert expand_arguments([f"data.root={path}"]) == {"data.root": [str(path)]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=range(0,1000000000000)", "limit of 1,000"),
        ("seed=shuffle(range(0,1000000000000))", "limit of 1,000"),
        ("seed=range(0,40) optim.lr=range(0.1,5,0.1)", "limit of 1,000"),
        ("seed=range(3,0)", "no values"),
        ("seed=range(0,3,0)", "invalid"),
        ("optim.lr=interval(0,1)", "no list of values"),
        ("seed=glob(*)", "only presets and groups"),
        ("resume=true,false", "one value"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(InputError, match=message):
        expand_arguments(arguments.split())


@pytest.mark.parametrize(
    "argument", ["optim.lr=1e-3,3e-3", "seed=range(0,3)", "optim=sgd,adamw", "config=a,b"]
)
def test_without_the_option_a_sweep_asks_for_it(argument):
    with pytest.raises(InputError, match="add -m"):
        parse_arguments([argument])
