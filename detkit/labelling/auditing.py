"""Ranks a data set's suspect labels, by how much more they look like decoys than like the rest.

No threshold of score or IoU suits every model and set. So each audit learns from its own decoys
what this model makes of a wrong label in these images.
"""

import collections
import logging
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from detkit.data.split import Split
from detkit.inference.loading import LoadedModel
from detkit.labelling.decoys import CLASS, LOCATION, REAL, SPURIOUS
from detkit.labelling.evidence import MATCH_IOU, paired_iou
from detkit.labelling.odds import fit_odds, resemblance
from detkit.labelling.survey import Survey, Table
from detkit.labelling.suspects import KINDS, Suspect

log = logging.getLogger(__name__)

# The share of labels that is taken to be wrong in each way, and in its mask alone.
_PRIOR, _MASK_PRIOR = 0.025, 0.005
_LISTED_ODDS = 0.03  # a little more than no evidence at all gives
_LEAST_UNLEARNT = 0.4  # the share of a fault's evidence that is left once a model has learnt it
_SAME_BOX_IOU, _SURE_SCORE = 0.8, 0.5
_FEW_FOUND = 0.3


def find_suspects(model: LoadedModel, splits: Mapping[str, Split]) -> list[Suspect]:
    """Return the suspects of `splits`, by role, most suspect first."""
    survey = Survey(model, splits)
    model.runner.notices.report()
    if not survey.claims:
        return []
    found = survey.detections["has_label"].sum() / (survey.claims["kind"] == REAL).sum()
    if found < _FEW_FOUND:
        log.warning(
            "The model finds only %.0f%% of the labelled objects, so its audit says little. "
            "Train it for longer, and on this data.",
            100 * found,
        )
    random = torch.Generator().manual_seed(model.settings.seed)
    suspects = [*_wrong_labels(survey, len(model.classes), random), *_missing_objects(survey)]
    return list(_without_repeats(sorted(suspects, key=lambda own: -own.score)))


def _label_odds(claims: Table, classes: int, random: torch.Generator) -> Tensor:
    """Return each claim's odds [N, 4] of being each kind of decoy, rather than right."""
    kinds, labels, use = claims["kind"], claims["label"], claims["is_sampled"]
    targets = torch.where(kinds == REAL, labels, classes + kinds - LOCATION)
    targets = torch.where(use & (kinds != CLASS), targets, -1)
    of_head, *frozen = (
        resemblance(claims[name], labels, targets, claims["tile"], classes)
        for name in claims
        if name.startswith("embedding")
    )
    # The model has partly learnt the true faults, but no decoy. So those move towards their label.
    learnt = torch.cat([claims["features"], of_head], 1)
    share = torch.empty((len(kinds), 1)).uniform_(_LEAST_UNLEARNT, 1, generator=random)
    share[claims["is_new"]] = 1
    learnt = torch.lerp(learnt[torch.arange(len(kinds)) + claims["owner"]], learnt, share)
    features = torch.cat([learnt, *frozen, claims["shape"], claims["is_new"][:, None]], 1)
    counts = torch.bincount(kinds[use], minlength=len(KINDS))
    odds = fit_odds(features, labels, kinds, len(KINDS), use)
    return torch.where(counts > 0, _PRIOR * odds * counts[REAL] / counts, 0)


def _mask_odds(claims: Table, random: torch.Generator) -> Tensor:
    """Return each claim's odds [N] that its mask is wrong, although its box is right."""
    odds = torch.zeros(len(claims["kind"]))
    rows = claims["mask_iou"].isfinite() & (claims["box_iou"] >= _SAME_BOX_IOU)
    rows &= claims["score"] > _SURE_SCORE  # on nothing, the model's mask means nothing
    if count := int(rows.sum()):
        ious, labels = claims["mask_iou"][rows], claims["label"][rows].repeat(2)
        ious = torch.cat([ious, ious * torch.empty(count).uniform_(0.2, 0.75, generator=random)])
        features = torch.cat([ious[:, None], claims["shape"][rows].repeat(2, 1)], 1)
        targets = torch.arange(2).repeat_interleave(count)
        odds[rows] = _MASK_PRIOR * fit_odds(features, labels, targets, 2, targets >= 0)[:count, 1]
    return odds * (claims["mask"] >= 0)


def _wrong_labels(survey: Survey, classes: int, random: torch.Generator) -> Iterator[Suspect]:
    claims = survey.claims
    odds = _label_odds(claims, classes, random)
    odds[:, REAL] = 0
    odds[:, LOCATION] *= claims["box_iou"] < _SAME_BOX_IOU  # or there would be nothing to propose
    odds[:, LOCATION] += _mask_odds(claims, random)
    is_listed = (claims["kind"] == REAL) & (odds.amax(1) > _LISTED_ODDS)
    for row in is_listed.nonzero()[:, 0].tolist():
        kind, index = int(odds[row].argmax()), int(claims["index"][row])
        suspect = _suspect(survey, claims, row, KINDS[kind], float(odds[row].sum()))
        label = int(survey.splits[int(claims["split"][row])][1].objects["label"][index])
        label = survey.class_of[int(claims["rival"][row])] if kind == CLASS else label
        suspect = suspect._replace(subject=index, label=label)
        yield suspect._replace(box=None, mask=None) if kind in (CLASS, SPURIOUS) else suspect


def _missing_objects(survey: Survey) -> Iterator[Suspect]:
    """Yield the detections without a label that look like those with one.

    This is learning from positive and unlabelled examples (Elkan and Noto, 2008).
    """
    found = survey.detections
    has_label = found["has_label"]
    if has_label.all() or not has_label.any():
        return
    everything = torch.ones_like(has_label)
    odds = fit_odds(found["features"], found["label"], has_label.long(), 2, everything)[:, 1]
    # Of the surest detections nearly all are objects, which shows how many of those lack a label.
    surest = has_label[odds.topk(max(1, int(has_label.sum()) // 3)).indices]
    odds = odds * max(_PRIOR, float((~surest).sum() / surest.sum().clamp(min=1)))
    for row in (~has_label & (odds > _LISTED_ODDS)).nonzero()[:, 0].tolist():
        yield _suspect(survey, found, row, "missing", float(odds[row]))


def _suspect(survey: Survey, table: Table, row: int, kind: str, odds: float) -> Suspect:
    split, image, label, mask = (int(table[n][row]) for n in ("split", "image", "label", "mask"))
    return Suspect(
        *(kind, odds / (1 + odds), survey.splits[split][0], image, None, survey.class_of[label]),
        table["box"][row].double().numpy(),
        survey.masks[mask] if mask >= 0 else None,
        float(table["score"][row]),
    )


def _without_repeats(suspects: list[Suspect]) -> Iterator[Suspect]:
    """Drop a missing object onto which an earlier suspect's box would move, and the reverse."""
    proposed: dict[tuple[str, int, str], list[Tensor]] = collections.defaultdict(list)
    for own in suspects:
        if own.box is not None:
            box, other = torch.from_numpy(own.box), {"missing": "location"}.get(own.kind, "missing")
            earlier = proposed[own.role, own.image, other]
            if earlier and (paired_iou(torch.stack(earlier), box) > MATCH_IOU).any():
                continue
            proposed[own.role, own.image, own.kind].append(box)
        yield own
