"""`Survey`: takes a model over a data set, tile by tile, and keeps the evidence for an audit."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor

from detkit.config.schema.flip_pairs import flip_indices
from detkit.data.classes import match_classes
from detkit.data.editing import Rle
from detkit.data.masks import encode
from detkit.data.split import Split
from detkit.errors import InputError, abridge
from detkit.evaluation.evaluator import read_labelled_image
from detkit.images import no_data
from detkit.images.bands import NO_DATA
from detkit.images.parts import Window
from detkit.images.windowed import AnyImage, crop, load
from detkit.inference.loading import LoadedModel
from detkit.inference.probing import Probe
from detkit.inference.results import make_prediction
from detkit.inference.runners import ModelRunner
from detkit.inference.tiling import tile_boxes, translate
from detkit.inference.tta import choose_flips
from detkit.labelling.decoys import REAL, with_decoys
from detkit.labelling.evidence import MATCH_IOU, Evidence, describe_shapes, paired_iou
from detkit.ops.boxes import box_area, box_intersection, box_iou
from detkit.utils.console import Progress

Table = dict[str, Tensor]  # columns by name

_ZOOMS = (1.25, 0.75)  # of the further views, in which less is known by heart
_DECOYED_LABELS, _MAX_REPEATS = (1500, 6000), 10  # the fewest and the most that are wanted
_SEAM_PIXELS = 2
_CLEAR_MASK_IOU = 0.85  # above which a mask cannot be suspect, and so needs no proposal


class Survey:
    """The evidence on `splits`, by role. Its labels are the model's, and its boxes the images'.

    Attributes:
        claims: A row for each label and each decoy. `owner` is the offset of its label's row.
        detections: A row for each detection.
        masks: The proposed masks, by their number in the tables' column `mask`.
        class_of: The data's label for each of the model's that it has.
    """

    def __init__(self, model: LoadedModel, splits: Mapping[str, Split]) -> None:
        assert isinstance(model.runner, ModelRunner)
        self._model, self._runner, self._settings = model, model.runner, model.settings
        self.splits, self.masks = list(splits.items()), list[Rle]()
        self._match_classes(splits["train"])
        self._random = torch.Generator().manual_seed(model.settings.seed)
        count = max(1, sum(len(split.non_crowd) for split in splits.values()))
        self._repeats = min(-(-_DECOYED_LABELS[0] // count), _MAX_REPEATS)
        self._decoyed_share = _DECOYED_LABELS[1] / count
        names = [category.name for category in model.classes]
        self._mirror = torch.tensor(flip_indices(names, model.settings.augment.flip_classes))
        flips = choose_flips(model.settings, model.classes)
        self._axis = int(flips[0] == "vertical") if flips else None
        self._rows: dict[str, dict[str, list[Tensor]]] = {
            name: collections.defaultdict(list) for name in ("claims", "detections")
        }
        self._tiles, self._has_masks = 0, any(split.has_masks for split in splits.values())
        with torch.no_grad():
            self._run()
        self.claims, self.detections = (
            {name: torch.cat(rows.pop(name)) for name in list(rows)} for rows in self._rows.values()
        )

    def _match_classes(self, train: Split) -> None:
        classes = self._model.classes
        matches = match_classes(train.classes, classes, by_id=train.has_class_ids)
        self.class_of = {theirs: own for own, theirs in reversed(matches.items())}
        self._labels = torch.tensor([matches.get(n, -1) for n in range(len(train.classes))])
        self._known = torch.tensor([label in self.class_of for label in range(len(classes))])
        counts = np.sum([split.objects_per_class() for _, split in self.splits], 0)
        used = torch.from_numpy(np.flatnonzero(counts))
        self._used = self._labels[used][self._labels[used] >= 0].unique()
        if len(self._used) == 0:
            raise InputError(
                f"The model knows none of the classes of {train.file}: "
                f"{abridge(own.name for own in train.classes)}. Its own are "
                f"{abridge(own.name for own in classes)}. Train one on this data first."
            )
        for label in used[self._labels[used] < 0].tolist():
            what = "Labels that were not audited, as the model lacks their class"
            self._runner.notices.add(what, int(counts[label]), example=train.classes[label].name)

    def _run(self) -> None:
        images = [(n, image) for n, (_, own) in enumerate(self.splits) for image in range(len(own))]
        held_out = set(self._model.held_out or ())
        with Progress("Auditing") as progress:
            for done, (number, index) in enumerate(images):
                role, split = self.splits[number]
                is_new = role != "train" or split.names[index] in held_out
                image = read_labelled_image(split, index, self._settings.preprocess)
                tiles = list(self._tiles_of(split.size_of(index)))
                for count, (window, share) in enumerate(tiles):
                    progress.update((done + count / len(tiles)) / len(images))
                    tile = crop(image, window) if len(tiles) > 1 else load(image)
                    origin = {"split": number, "image": index, "is_new": is_new}
                    self._look(tile, split, window, share, origin | {"tile": self._tiles})
                    self._tiles += 1

    def _tiles_of(self, size: tuple[int, int]) -> Iterator[tuple[Window, Tensor]]:
        """Yield each tile, and its share [4]: the points that are nearest to its centre."""
        predict = self._settings.predict
        tiles = tile_boxes(*size, predict.tile_size or max(size), predict.tile_overlap)
        centres, shares = (tiles[:, :2] + tiles[:, 2:]) / 2, torch.empty(tiles.shape)
        for axis in (0, 1):
            own, rank = centres[:, axis].unique(return_inverse=True)
            borders = torch.cat(
                [own[:1] - torch.inf, (own[1:] + own[:-1]) / 2, own[:1] + torch.inf]
            )
            shares[:, axis], shares[:, axis + 2] = borders[rank], borders[rank + 1]
        return zip(map(tuple, tiles.tolist()), shares, strict=True)

    def _look(
        self, tile: AnyImage, split: Split, window: Window, share: Tensor, origin: dict[str, Any]
    ) -> None:
        """Gather the evidence on the labels and the detections whose centres are in `share`."""
        shift = torch.tensor(window[:2] * 2)
        share, frame = share - shift, torch.tensor([0, 0, *tile.size])
        indices = torch.from_numpy(split.indices_of(origin["image"]))
        boxes = torch.from_numpy(split.corners(split.objects_of(origin["image"]))).float() - shift
        is_near = box_intersection(boxes, frame[None].float())[:, 0] > 0
        indices, boxes = indices[is_near], boxes[is_near]
        objects = split.objects[indices.numpy()]
        is_crowd = torch.tensor(objects["crowd"].copy())
        labels = self._labels[torch.tensor(objects["label"].copy()).long()]
        crowds, (indices, boxes, labels) = (
            boxes[is_crowd],
            (own[~is_crowd] for own in (indices, boxes, labels)),
        )
        views = [Probe(self._runner, self._settings, tile)] + [
            Probe(self._runner, self._settings, tile, zoom, self._axis, self._mirror)
            for zoom in _ZOOMS
        ]
        evidence = Evidence(views, tile.size, self._known)

        def masks_at(at: Tensor, classes: Tensor) -> list[Rle | None]:
            return self._segment(views[0], split, origin["image"], window, at, classes)

        is_here = _has_centre(share, boxes) & (labels >= 0)
        is_whole = _holds(frame, boxes)
        what = "Labels that were not audited, as no tile holds them whole"
        fix = "Raise predict.tile_overlap or predict.tile_size."
        self._runner.notices.add(what, int((is_here & ~is_whole).sum()), fix)
        if len(rows := (is_here & is_whole).nonzero()[:, 0]):
            is_sampled = bool(torch.rand((), generator=self._random) < self._decoyed_share)
            repeats = self._repeats * (is_sampled or not self._rows["claims"])
            claims = with_decoys(boxes, labels, rows, tile.size, self._used, repeats, self._random)
            features, corrected, scores, rivals = evidence.judge(claims, boxes)
            corrected, count = evidence.snapped(corrected), len(rows)
            masks = masks_at(corrected[:count], labels[rows])
            mask_ious = torch.full((len(features),), torch.nan)
            mask_ious[:count] = _mask_ious(split, indices[rows], masks)
            box_ious = paired_iou(corrected, claims.boxes)
            is_clear = (mask_ious > _CLEAR_MASK_IOU) & (box_ious > _CLEAR_MASK_IOU)
            keeps = (claims.kinds == REAL) & mask_ious.isfinite() & ~is_clear
            own = {"kind": claims.kinds, "label": claims.labels, "rival": rivals, "score": scores}
            own |= {"features": features, "shape": describe_shapes(claims.boxes, tile.size)}
            own |= {"index": indices[claims.owners], "box": corrected + shift}
            own |= {"owner": torch.searchsorted(rows, claims.owners) - torch.arange(len(features))}
            own |= {"box_iou": box_ious, "mask_iou": mask_ious, "mask": self._keep(masks, keeps)}
            embeddings = enumerate(views[0].embed(claims.boxes))
            own |= {f"embedding_{number}": values.bfloat16() for number, values in embeddings}
            self._add("claims", own, origin | {"is_sampled": repeats > 0})

        found = evidence.detections
        features, has_label = evidence.describe_detections(boxes, labels)
        is_open = _is_open(found.boxes, boxes, crowds, tile)
        is_inner = torch.tensor(window) != torch.tensor(
            [0, 0, *split.size_of(origin["image"])[::-1]]
        )
        interior = frame + is_inner * torch.tensor([1, 1, -1, -1]) * _SEAM_PIXELS
        is_seen = _has_centre(share, found.boxes) & _holds(interior, found.boxes)
        rows = (is_seen & (has_label | is_open)).nonzero()[:, 0]
        rows = rows[has_label[rows].int().argsort(stable=True)]  # those that need a mask first
        found, is_lacking = found.select(rows), ~has_label[rows]
        masks = masks_at(found.boxes[is_lacking], found.labels[is_lacking])
        own = {"features": features[rows], "has_label": ~is_lacking, "score": found.scores}
        own |= {"label": found.labels, "box": found.boxes + shift}
        self._add("detections", own | {"mask": self._keep(masks, is_lacking)}, origin)

    def _add(self, table: str, columns: Table, constants: dict[str, Any]) -> None:
        count = len(columns["label"])
        for name, value in (
            columns | {k: torch.full((count,), v) for k, v in constants.items()}
        ).items():
            self._rows[table][name].append(value)

    def _keep(self, masks: list[Rle | None], keeps: Tensor) -> Tensor:
        """Store the `masks` of the first rows where `keeps` [N], and return their numbers or -1."""
        numbers = torch.full((len(keeps),), -1)
        for row, mask in enumerate(masks):
            if mask and keeps[row]:
                numbers[row] = len(self.masks)
                self.masks.append(mask)
        return numbers

    def _segment(
        self, view: Probe, split: Split, image: int, window: Window, boxes: Tensor, labels: Tensor
    ) -> list[Rle | None]:
        """Return the model's mask in each box, if both it and the data have masks."""
        head, size = self._settings.model.mask_head, split.size_of(image)
        masks: list[Rle | None] = [None] * len(boxes)
        can_draw = ~torch.isin(labels, torch.tensor(head.box_only_labels, dtype=torch.int64))
        rows = (can_draw & (boxes[:, 2:] - boxes[:, :2] > 1).all(1)).nonzero()[:, 0]
        if head.enabled and len(rows) and self._has_masks:
            objects = translate(view.segment(boxes[rows], labels[rows]), *window[:2])
            drawn = make_prediction(objects, self._model.classes, size).masks
            assert drawn is not None
            for number, row in enumerate(rows.tolist()):
                masks[row] = runs.to_rle(*size) if (runs := drawn.runs(number)).area else None
        return masks


def _has_centre(region: Tensor, boxes: Tensor) -> Tensor:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((centres >= region[:2]) & (centres < region[2:])).all(1)


def _holds(region: Tensor, boxes: Tensor, slack: float = 0.01) -> Tensor:
    return ((boxes[:, :2] >= region[:2] - slack) & (boxes[:, 2:] <= region[2:] + slack)).all(1)


def _is_open(found: Tensor, labelled: Tensor, crowds: Tensor, tile: AnyImage) -> Tensor:
    """Return which of the boxes `found` lie on no label, in no crowd and not on no-data."""
    is_open = (box_iou(found, labelled) < MATCH_IOU).all(1)
    is_open &= (2 * box_intersection(found, crowds) < box_area(found)[:, None]).all(1)
    if NO_DATA in tile.info:
        is_open &= ~torch.from_numpy(no_data.lies_on(tile.info[NO_DATA], tile.size, found.numpy()))
    return is_open


def _mask_ious(split: Split, indices: Tensor, masks: list[Rle | None]) -> Tensor:
    """Return the IoU of each object's mask with its own of `masks`, or NaN if either has none."""
    ious = torch.full((len(masks),), torch.nan)
    for row, (own, mask) in enumerate(zip(split.objects[indices.numpy()], masks, strict=True)):
        if mask and own["has_mask"]:
            size = split.size_of(own["image"])
            labelled = encode(split.shapes.segmentation(own["row"], *size), *size)
            ious[row] = coco_mask.iou([mask], [labelled], [0])[0, 0]
    return ious
