import json

import numpy as np
import pytest
from PIL import Image

from detkit.autoconfig.rules import resolve
from detkit.config import schema
from detkit.config.compose import Config
from detkit.config.schema import KeypointHeadSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats.coco import read_annotations
from detkit.data.keypoints import remap_keypoints
from detkit.data.loading import load_training_data
from detkit.data.pipeline import transforms
from detkit.data.pipeline.copy_paste import copy_paste
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.errors import InputError
from detkit.structures import MASK_SIDE

NAMES = ["nose", "left_paw", "right_paw"]
POINTS = [30, 14, 2, 16, 40, 2, 50, 30, 1]
CAT = {"id": 1, "name": "cat", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
HEAD = KeypointHeadSettings(enabled=True)


def write(path, *changes, categories=(CAT,)):
    usual = {"image_id": 1, "category_id": 1, "iscrowd": 0, "area": 900, "keypoints": POINTS}
    annotations = [
        {"id": n + 1, "bbox": [10, 10, 46 + n, 36], **usual, **change}
        for n, change in enumerate(changes)
    ]
    images = [{"id": 1, "file_name": "a.png", "height": 60, "width": 80}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))
    return path


def read(tmp_path, *changes, **options):
    problems = Problems()
    path = write(tmp_path / "a.json", *changes, **options)
    split = read_annotations(path, problems, with_keypoints=True).finish()
    return split, {problem.kind: problem.count for problem in problems}


def test_a_valid_file_is_read_as_written(tmp_path):
    split, problems = read(tmp_path, {}, {"keypoints": None})
    assert problems == {} and split.keypoints.edges == [NAMES[:2], NAMES[::2]]
    written = [(e["keypoints"], e["num_keypoints"]) for e in split.to_coco()["annotations"]]
    assert written == [(POINTS, 3), ([0] * 9, 0)]
    assert read_annotations(split.file, Problems()).finish().keypoints is None


@pytest.mark.parametrize(
    ("given", "kind", "kept"),
    [
        ([[30, 14, 2], [16, 40, 2], [50, 30, 1]], "keypoints_layout", POINTS),
        (list(map(str, POINTS)), "keypoints_layout", POINTS),
        ([30, 14, 0, 0, 50, 30], "keypoints_layout", [30, 14, 2, 0, 0, 0, 50, 30, 2]),
        (POINTS[:7], "keypoints_invalid", [0] * 9),
        ({"nose": 1}, "keypoints_invalid", [0] * 9),
        ([float("nan"), *POINTS[1:]], "keypoints_invalid", [0, 0, 0, *POINTS[3:]]),
        ([10**400, *POINTS[1:]], "keypoints_invalid", [0, 0, 0, *POINTS[3:]]),
        ([79, *POINTS[1:]], "keypoints_outside", [79, *POINTS[1:]]),
        ([0.5, 0.5, 2] * 3, "keypoints_as_fractions", [40, 30, 2] * 3),
    ],
)
def test_problems_are_counted_and_repaired(tmp_path, given, kind, kept):
    split, problems = read(tmp_path, {"keypoints": given})
    assert problems == {kind: 1} and split.keypoints.points.ravel().tolist() == kept


def test_a_missing_box_is_drawn_round_the_points(tmp_path):
    split, problems = read(tmp_path, {"bbox": None})
    assert problems == {"box_from_keypoints": 1}
    assert split.objects["bbox"].tolist() == [[16, 14, 35, 27]]


def test_points_without_names_are_numbered_and_edges_may_count_from_zero(tmp_path):
    split, _ = read(tmp_path, {}, categories=[{"id": 1, "name": "cat", "skeleton": [[0, 2], 7]}])
    assert split.keypoints.edges == [["point 1", "point 3"]]
    assert remap_keypoints(split, HEAD, NAMES, Problems()).keypoints.edges == [NAMES[::2]]
    with pytest.raises(InputError, match="two keypoints called 'a'"):
        read(tmp_path, {}, categories=[CAT | {"keypoints": ["a", "b", "a"]}])


def test_classes_share_the_points_of_one_name(tmp_path, messages):
    fish = {"id": 2, "name": "fish", "keypoints": ["fin", "nose"]}
    classes = [CAT, fish, {"id": 3, "name": "ball"}]
    own = {"category_id": 2, "keypoints": [20, 21, 2, 22, 23, 2]}
    split, _ = read(tmp_path, {}, own, categories=classes)
    assert split.keypoints.points[1].tolist() == [[22, 23, 2], [0] * 3, [0] * 3, [20, 21, 2]]
    config = Config("finetune_lite", {"model.keypoint_head.enabled": True})
    head = resolve(config, split)[0].model.keypoint_head
    assert (head.names, head.by_class) == ([*NAMES, "fin"], [NAMES, ["fin", "nose"], []])
    assert "flip_pairs" not in messages()
    resolve(config, read(tmp_path, own, categories=[fish])[0])
    assert "show no left and right" in messages()


def test_points_are_matched_to_a_models_by_name(tmp_path):
    split, problems = read(tmp_path, {})[0], Problems()
    adopted = remap_keypoints(split, HEAD, ["Right paw", "tail", "nose", "left_paw"], problems)
    assert adopted.keypoints.points.ravel().tolist() == [*POINTS[6:], 0, 0, 0, *POINTS[:6]]
    assert adopted.keypoints.sigmas == [0.07, 0.07, 0.026, 0.07] and not list(problems)
    remap_keypoints(split, HEAD, ["noze", *NAMES[1:]], problems)
    with pytest.raises(InputError, match=r"not among the model's.*'nose'.*noze"):
        problems.announce()
    with pytest.raises(InputError, match="2 values for the 3 keypoints"):
        remap_keypoints(split, KeypointHeadSettings(sigmas=[1, 2]), None, problems)


def test_data_without_keypoints_is_refused(shapes):
    with pytest.raises(InputError, match="has no keypoints"):
        load_training_data(schema.to_settings({"data.root": str(shapes)}).data, 0, head=HEAD)


def test_points_stay_on_their_pixels_and_left_stays_left(tmp_path):
    """Each point is a dot of its own colour, so the picture shows where it has gone."""
    pixels = np.zeros((60, 80, 3), np.uint8)
    for channel, (x, y, _) in enumerate(np.reshape(POINTS, (3, 3))):
        pixels[y - 1 : y + 2, x - 1 : x + 2, channel] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    values = {"data.root": str(write(tmp_path / "a.json", {})), "preprocess.short_side": 90}
    values |= {"augment.vertical_flip": 0.5, "augment.zoom": [0.8, 2.5]}
    settings = schema.to_settings(values | {"model.keypoint_head.names": NAMES})
    dataset = TrainingSet(load_training_data(settings.data, 0, head=HEAD).train, settings)

    def turn(points):
        first, second = points[1:, :2] - points[0, :2]
        return np.sign(first[0] * second[1] - first[1] * second[0])

    cropped, mirrored = 0, 0
    for seed in range(60):
        example = dataset.example(0, BatchStyle(turned=seed % 2), np.random.default_rng(seed))
        shown, size = np.asarray(example.image), np.array(example.image.size)
        for points in example.keypoints:
            labelled = points[points[:, 2] > 0, :2]
            assert ((labelled >= 0) & (labelled <= size)).all()
            cropped += len(labelled) < 3
            if len(labelled) == 3 and ((labelled > 8) & (labelled < size - 8)).all():
                colours = [shown[int(y), int(x)].argmax() for x, y in labelled]
                mirrored += colours == [0, 2, 1]
                assert turn(points) == turn(np.reshape(POINTS, (3, 3)))
                for point, colour in zip(labelled, colours, strict=True):
                    centre = np.average(
                        np.indices(size[::-1])[::-1].reshape(2, -1), 1, shown[..., colour].ravel()
                    )
                    assert point == pytest.approx(centre + 0.5, abs=0.15)
    assert cropped > 3 and mirrored > 3


def test_copy_paste_brings_points_along_and_hides_those_that_it_covers():
    def example(box, points):
        return transforms.Example(
            Image.new("RGB", (40, 40)),
            np.float32([box]),
            np.zeros(1, np.int64),
            np.full((1, MASK_SIDE, MASK_SIDE), 255, np.uint8),
            np.ones(1, bool),
            np.zeros((0, 4), np.float32),
            np.float32([points]),
        )

    below = example([0, 0, 30, 30], [[5, 5, 2], [25, 20, 2]])
    above = example([20, 10, 40, 40], [[22, 22, 2], [0, 0, 0]])
    outcomes = [copy_paste(below, above, np.random.default_rng(seed)) for seed in range(8)]
    assert {str(outcome.keypoints.astype(int).tolist()) for outcome in outcomes} == {
        str([[[5, 5, 2], [25, 20, 2]]]),
        str([[[5, 5, 2], [0, 0, 0]], [[22, 22, 2], [0, 0, 0]]]),
    }
