"""The row budget follows the number of foreground RoIs, and reports those that it drops."""

import logging

import pytest
import torch

from detkit.config import schema
from detkit.training.row_budget import MIN_STEPS, RowBudget
from detkit.utils.distributed import ProcessGroup
from tests.runs import lines, train


def budget_after(peaks, **values):
    budget = RowBudget(schema.to_settings({f"train.{k}": v for k, v in values.items()}))
    for peak in peaks:
        budget.adapt(peak)
    return budget


@pytest.mark.parametrize(
    ("peaks", "rows"),
    [
        ([70] * (MIN_STEPS - 1), 256),
        ([70] * MIN_STEPS, 96),
        ([0] * MIN_STEPS, 32),
        ([70] * 300 + [150], 192),
        ([250] + [70] * 199, 256),
        ([250] + [70] * 200, 96),
    ],
    ids=["starts full", "shrinks", "never empty", "grows at once", "remembers", "forgets"],
)
def test_the_budget_follows_the_recent_peak(peaks, rows):
    assert budget_after(peaks).rows(images=2) == rows


def test_all_rows_can_be_kept():
    assert budget_after([0] * 300, foreground_rows="all").rows(images=2) == 256


@pytest.mark.parametrize(("fullest", "level"), [(101, logging.INFO), (140, logging.WARNING)])
def test_dropped_rows_are_counted_and_logged_once(caplog, fullest, level):
    budget = budget_after([])
    budget.record(torch.tensor([fullest, 60]), rows=100)
    budget.record(torch.tensor([100, 0]), rows=100)
    assert budget.read(ProcessGroup()) == [
        {"foreground_rois": fullest + 60, "foreground_rois_dropped": fullest - 100},
        {"foreground_rois": 100, "foreground_rois_dropped": 0},
    ]
    budget.log_dropped()
    budget.log_dropped()
    (record,) = caplog.records
    assert record.levelno == level
    assert f"{fullest - 100} of {fullest + 160} foreground RoIs" in record.getMessage()


def test_a_run_logs_the_rows_that_its_budget_drops(shapes, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(RowBudget, "rows", lambda *_: 2)
    train(shapes, tmp_path, train__compile=True)
    log = lines(tmp_path / "log.jsonl")
    dropped = [line["foreground_rois_dropped"] for line in log]
    assert dropped == [line["foreground_rois"] - 2 for line in log]
    assert min(dropped) > 0
    assert f"A random {sum(dropped)} of " in messages()


def test_the_budget_fits_a_model_with_fewer_proposals_than_samples(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    few = {"model__rpn__train_proposals": 10, "model__box_head__samples": 512}
    train(shapes, tmp_path, train__compile=True, **few)
    assert [line["foreground_rois_dropped"] for line in lines(tmp_path / "log.jsonl")] == [0] * 4
