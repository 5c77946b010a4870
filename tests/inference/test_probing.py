import pytest
import torch
from PIL import Image

from detkit.inference.loading import load_runner
from detkit.inference.probing import Probe
from detkit.inference.results import make_prediction
from detkit.inference.tta import reflect_boxes


@pytest.fixture(params=["trained", "trained_fine"])
def model(request):
    run = request.getfixturevalue(request.param)  # which may have to train first
    with torch.no_grad():
        yield load_runner(str(run.best_checkpoint), {})


@pytest.fixture
def image(shapes):
    return Image.open(shapes / "images/val_001.jpg").resize((200, 150))


def test_a_probe_finds_and_draws_what_the_runner_does(model, image):
    expected, probe = model.runner(image), Probe(model.runner, model.settings, image)
    found, proposals = probe.detect()
    order = torch.cdist(found.boxes, expected.boxes).argmin(1)  # mask scoring reorders them
    assert sorted(order.tolist()) == list(range(len(expected.boxes)))
    expected = expected.select(order)
    torch.testing.assert_close(found.boxes, expected.boxes)
    assert found.labels.equal(expected.labels)
    assert len(found.boxes) > 1 and proposals.probabilities.max() == found.scores[0]
    drawn = probe.segment(found.boxes.flip(0), found.labels.flip(0))
    ours, theirs = (make_prediction(own, model.classes, (150, 200)) for own in (drawn, expected))
    assert (torch.stack(ours.masks).flip(0) != torch.stack(theirs.masks)).sum() <= 2


def test_a_flipped_view_answers_in_the_images_own_boxes_and_classes(model, image):
    mirror, boxes = torch.tensor([1, 0, 2]), torch.tensor([[10.0, 20, 70, 90], [90, 5, 150, 60]])
    view = Probe(model.runner, model.settings, image, 1.25, 0, mirror)
    plain = Probe(model.runner, model.settings, image.transpose(0), 1.25)
    ours, theirs = view.judge(boxes), plain.judge(reflect_boxes(boxes, 0, 200))
    torch.testing.assert_close(ours[0], theirs[0][:, mirror])
    torch.testing.assert_close(ours[1].boxes, reflect_boxes(theirs[1].boxes, 0, 200)[:, mirror])
    assert view.detect()[0].labels.equal(mirror[plain.detect()[0].labels])
