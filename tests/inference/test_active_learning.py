"""The ranking of what to label next."""

import shutil

import torch

from detkit.cli import main
from detkit.inference import active_learning
from detkit.inference.active_learning import Lesson, rank_lessons, sum_doubts
from detkit.structures import Instances
from tests.predictions import table


def order(*lessons):
    """Each lesson is its doubts by label, and its grey."""
    given = [Lesson(list(doubts.items()), f"{grey:02x}" * 48) for doubts, grey in lessons]
    ranks = rank_lessons(enumerate(given))
    assert sorted(ranks.values()) == list(range(1, len(ranks) + 1))
    return sorted(ranks, key=ranks.get)


def test_a_detection_counts_most_at_a_score_of_a_half():
    objects = Instances(
        torch.zeros(4, 4), torch.tensor([0.5, 0.9, 1, 0.1]), torch.tensor([2, 2, 1, 0])
    )
    assert sum_doubts(objects) == [(0, 0.36), (2, 1.36)]
    assert sum_doubts(objects.select(torch.zeros(4, dtype=torch.bool))) == []


def test_the_uncertain_come_first_and_a_lookalike_last():
    assert order(({0: 1}, 0), ({0: 9}, 200), ({0: 8}, 200), ({}, 100)) == [1, 0, 3, 2]


def test_a_class_that_is_not_yet_covered_counts_for_more():
    assert order(({0: 9}, 100), ({0: 4}, 0), ({7: 2}, 200)) == [0, 2, 1]


def test_without_detections_or_differences_each_image_still_has_a_rank():
    assert order(({}, 5), ({}, 5), ({}, 5)) == [0, 1, 2]
    assert order(({}, 5), ({}, 6), ({}, 250)) == [0, 2, 1]
    assert order() == []


def test_a_large_job_ranks_only_its_best():
    ranked = order(*(({0: number}, number % 256) for number in range(5000)))
    assert len(ranked) == active_learning.RANKED and ranked[0] == 4999 and min(ranked) >= 3000


def test_counts_ranks_a_copy_last_whatever_the_threshold(trained, shapes, tmp_path):
    photos = shutil.copytree(shapes / "images", tmp_path / "photos")
    shutil.copy(photos / "val_001.jpg", photos / "with_a_copy.jpg")

    def ranks(threshold):
        words = [
            f"checkpoint={trained.best_checkpoint}",
            f"input={photos}",
            "predict.pictures=false",
        ]
        words += [f"predict.score_threshold={threshold}", f"output_dir={tmp_path / 'out'}"]
        assert main(["predict", *words]) == 0
        return [int(row["label_next"]) for row in table(tmp_path / "out/counts.csv")]

    assert (found := ranks(0.5)) == ranks(0.99)
    assert sorted(found) == list(range(1, 18)) and found[-1] == 17 and found != sorted(found)
