import numpy as np
import pytest
import torch

from detkit.inference.results import make_prediction
from detkit.structures import Category, Instances

BOXES = torch.tensor([[0.0, 0, 4, 4], [4, 4, 12, 8], [2, 8, 8, 16]])
OBJECTS = Instances(
    BOXES, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([0, 1, 0]), torch.ones(3, 28, 28)
)
FOUND = make_prediction(OBJECTS, [Category(1, "cat"), Category(2, "dog")], (16, 20))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (FOUND.labels == 0, [0, 2]),
        (np.array([False, True, False]), [1]),
        ([2, -3], [2, 0]),
        (torch.tensor([1]), [1]),
        (slice(None, None, -1), [2, 1, 0]),
        (FOUND.labels == 7, []),
    ],
)
def test_masks_and_predictions_are_indexed_like_boxes(index, rows):
    picked, full = FOUND[index], torch.stack(FOUND.masks).numpy()
    assert torch.equal(picked.boxes, BOXES[rows]) and picked.names == [FOUND.names[r] for r in rows]
    assert np.array_equal(picked.masks, full[rows]) and np.array_equal(
        FOUND.masks[index], full[rows]
    )
    assert picked.above(0.75).scores.tolist() == [FOUND.scores[r] for r in rows if r < 2]


def test_one_index_gives_one_mask():
    assert FOUND.masks[FOUND.scores.argmax()].sum() == 16 and len(FOUND[1]) == 1
