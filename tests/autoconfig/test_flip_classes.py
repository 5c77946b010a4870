import numpy as np
import pytest

from detkit.autoconfig.rules import resolve
from detkit.config.compose import Config
from detkit.config.schema.flip_pairs import find_class_pairs
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.errors import InputError
from tests.coco_files import content, load, write
from tests.tiny import TINY


@pytest.mark.parametrize(
    "pair", [("left hand", "right hand"), ("Door_L", "Door_R"), ("turnLeft", "Turn-Right")]
)
def test_pairs_are_found_by_their_words(pair):
    assert find_class_pairs(["leftover", pair[1], "bright", pair[0], "left"]) == [list(pair)]


@pytest.mark.parametrize("names", [["L", "R"], ["sign A", "sign L", "sign R"]])
def test_letters_are_no_sides(names):
    assert find_class_pairs(names) == []


def prepare(folder, names, keys):
    for name in ("train", "val"):
        write(folder / f"{name}.json", content(names=names, prefix=name), folder / "images")
    split = load(folder).train
    return split, resolve(Config("finetune_lite", TINY | keys), split)[0]


@pytest.mark.parametrize(
    ("horizontal", "vertical", "turned", "label"),
    [(0, 0, False, 0), (1, 0, False, 1), (0, 1, False, 1), (1, 1, False, 0), (1, 0, True, 1)],
)
def test_each_reflection_swaps_the_class(tmp_path, horizontal, vertical, turned, label):
    keys = {"augment.horizontal_flip": horizontal, "augment.vertical_flip": vertical}
    names = ["left shoe", "right shoe"]
    keys |= {} if horizontal else {"augment.flip_classes": [names]}
    examples = TrainingSet(*prepare(tmp_path, names, keys))
    example = examples.example(0, BatchStyle(turned=turned), np.random.default_rng(0))
    assert example.labels.tolist() == [label]


def test_a_side_without_its_pair_is_warned_of(tmp_path, messages):
    prepare(tmp_path, ["left turn", "stop"], {"augment.flip_classes": []})
    assert "mirror image" not in messages()
    prepare(tmp_path, ["left turn", "stop"], {})
    assert "No class is the mirror image of left turn" in messages()


def test_vertical_flips_alone_swap_nothing_and_say_so(tmp_path, messages):
    keys = {"augment.horizontal_flip": 0, "augment.vertical_flip": 0.5}
    assert prepare(tmp_path, ["left turn", "right turn"], keys)[1].augment.flip_classes == []
    assert "left turn and right turn do not swap" in messages()


def test_an_unknown_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="flip_classes names q"):
        prepare(tmp_path, ["p", "b"], {"augment.flip_classes": [["p", "q"]]})
