import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from tests.coco_files import orientation


@pytest.fixture(scope="module")
def predictor(trained):
    return detkit.Predictor(trained.best_checkpoint, score_threshold=0.1, device="cpu")


@pytest.fixture(scope="module")
def photo(shapes):
    return Image.open(shapes / "images/val_001.jpg").resize((144, 96))


def assert_same(first, second):
    assert len(first) > 0 and first.names == second.names
    assert torch.equal(first.boxes, second.boxes) and torch.equal(first.scores, second.scores)


def test_a_prediction_is_in_the_originals_pixels_and_best_first(predictor, photo):
    found = predictor(photo)
    assert found.size == (96, 144) and 96 < found.boxes[:, 2].max() <= 144
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
    assert found.scores.min() > 0.1
    assert found.names == [predictor.classes[label].name for label in found.labels]
    assert len(list(found.masks)) == len(found) and len(found.masks[:1]) == 1
    mask, (x1, y1, x2, y2) = found.masks[0], found.boxes[0].tolist()
    rows, columns = mask.nonzero().T
    assert (mask.dtype, mask.shape) == (torch.bool, (96, 144))
    assert x1 - 1 <= columns.min() < columns.max() <= x2 and y1 - 1 <= rows.min() < rows.max() <= y2


def test_every_form_of_one_photo_gives_the_same_detections(predictor, photo, tmp_path):
    photo.save(tmp_path / "plain.png")
    photo.save(tmp_path / "plain.tif")
    photo.convert("RGBA").save(tmp_path / "alpha.png")
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=orientation(6))
    array = np.array(photo)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = [*tmp_path.iterdir(), str(tmp_path / "plain.png"), Image.open(tmp_path / "turned.png")]
    forms += [
        array,
        array / 255,
        array.astype(np.uint16) * 257,
        tensor,
        tensor / 255,
        tensor.permute(1, 2, 0),
    ]
    for found in predictor(forms):
        assert_same(found, predictor(photo))


def test_a_result_does_not_depend_on_the_other_images(predictor, photo):
    alone = predictor(photo)
    assert_same(predictor([photo.resize((50, 300)), photo])[1], alone)
    assert_same(predictor(np.stack([np.zeros((96, 144, 3), np.uint8), photo]))[1], alone)
    assert predictor([]) == []


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (900, 3)])
def test_odd_sizes(predictor, size):
    assert predictor(np.zeros(size, np.uint8)).size == size


def test_nothing_found(trained, photo):
    found = detkit.Predictor(trained.output_dir, score_threshold=1)(photo)
    assert (found.boxes.shape, found.names, list(found.masks)) == ((0, 4), [], [])


@pytest.mark.parametrize(
    "image", ["nowhere.jpg", 3, np.zeros((5, 5, 7)), np.zeros((0, 5, 3)), b"bytes"], ids=repr
)
def test_a_non_image_is_refused(predictor, image):
    with pytest.raises(detkit.InputError, match="image"):
        predictor(image)


def test_only_what_the_weights_do_not_depend_on_can_be_set(trained, photo):
    few = detkit.Predictor(trained.best_checkpoint, 0, settings={"model.detections.limit": 2})
    assert len(few(photo)) == 2
    with pytest.raises(detkit.InputError, match=r"model\.roi_align\.aligned=false cannot be set"):
        detkit.Predictor(trained.best_checkpoint, settings={"model.roi_align.aligned": False})


def test_region_features(predictor, photo):
    found = predictor(photo)
    features = predictor.region_features(photo)
    assert features.shape == (len(found), 64) and not torch.equal(features[0], features[-1])
    torch.testing.assert_close(
        predictor.region_features(photo, found.boxes[-1:].tolist()), features[-1:]
    )
    doubled = photo.resize((288, 192), Image.Resampling.NEAREST)
    assert (
        torch.cosine_similarity(predictor.region_features(doubled, 2 * found.boxes), features).min()
        > 0.98
    )
    assert predictor.region_features(photo, []).shape == (0, 64)
    with pytest.raises(ValueError, match="boxes row 1 has a corner that is not finite"):
        predictor.region_features(photo, [[0, 0, 9, 9], [0, 0, float("nan"), 9]])


def test_it_needs_no_hydra(trained):
    program = (
        "import sys, numpy, detkit;"
        f"detkit.Predictor({str(trained.best_checkpoint)!r})(numpy.ones((9, 9)));"
        "print([name for name in ('hydra', 'omegaconf') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
