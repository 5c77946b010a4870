"""`Survey`: takes a model over a data set, tile by tile, and keeps the evidence for an audit."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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
from detkit.inference.runners import ModelRunner, note_caps
from detkit.inference.tiling import tile_boxes, translate
from detkit.inference.tta import choose_flips
from detkit.labelling.decoys import with_decoys
from detkit.labelling.evidence import MATCH_IOU, Evidence, describe_shapes, paired_iou
from detkit.ops.boxes import box_area, box_intersection, box_iou
from detkit.utils.console import Progress

Table = dict[str, Tensor]  # columns by name

_ZOOMS = (1.25, 0.75)  # of the further views, in which less is known by heart
_DECOYED_LABELS, _MAX_REPEATS = (1500, 6000), 10  # the fewest and the most that are wanted
_SEAM_PIXELS = 2
_CLEAR_IOU = 0.85  # of both box and mask, above which no proposed mask is kept


class _Tile(NamedTuple):
    """A tile, or a whole image, with the M labels that reach into it. Boxes are in its pixels."""

    split: Split
    image: int
    pixels: AnyImage
    shift: Tensor  # [4]: from its boxes to the image's
    share: Tensor  # [4]: it answers for the objects whose centres are in here
    indices: Tensor  # [M], in the split's `objects`
    boxes: Tensor  # [M, 4]
    labels: Tensor  # [M]: the model's, or -1
    crowds: Tensor  # [C, 4]

    @property
    def frame(self) -> Tensor:
        return torch.tensor([0, 0, *self.pixels.size])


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
                    pixels = crop(image, window) if len(tiles) > 1 else load(image)
                    origin = {"split": number, "image": index, "is_new": is_new}
                    self._look(self._tile(split, index, pixels, window, share), origin)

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

    def _tile(
        self, split: Split, image: int, pixels: AnyImage, window: Window, share: Tensor
    ) -> _Tile:
        indices, boxes = split.indices_of(image), split.corners(split.objects_of(image))
        is_near = ((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2])).all(1)
        is_crowd, shift = split.objects["crowd"][indices], torch.tensor(window[:2] * 2)
        own, crowds = (
            torch.from_numpy(boxes[is_near & kind]).float() - shift
            for kind in (~is_crowd, is_crowd)
        )
        indices = indices[is_near & ~is_crowd]
        labels = self._labels[torch.from_numpy(split.objects["label"][indices]).long()]
        place = (split, image, pixels, shift, share - shift)
        return _Tile(*place, torch.from_numpy(indices), own, labels, crowds)

    def _look(self, tile: _Tile, origin: dict[str, Any]) -> None:
        plain = Probe(self._runner, self._settings, tile.pixels)
        further = [
            Probe(self._runner, self._settings, tile.pixels, zoom, self._axis, self._mirror)
            for zoom in _ZOOMS
        ]
        evidence = Evidence([plain, *further], tile.pixels.size, self._known)
        note_caps(evidence.detections, self._settings, self._runner.notices, "Raise {}.")
        is_here = _has_centre(tile.share, tile.boxes) & (tile.labels >= 0)
        is_whole = _holds(tile.frame, tile.boxes)
        what = "Labels that were not audited, as no tile holds them whole"
        fix = "Raise predict.tile_overlap or predict.tile_size."
        self._runner.notices.add(what, int((is_here & ~is_whole).sum()), fix)
        if len(rows := (is_here & is_whole).nonzero()[:, 0]):
            draw = float(torch.rand((), generator=self._random))
            is_sampled = draw < self._decoyed_share or not self._rows["claims"]
            claims = self._weigh_labels(tile, rows, self._repeats * is_sampled, plain, evidence)
            self._add("claims", claims, origin | {"is_sampled": is_sampled, "tile": self._tiles})
            self._tiles += 1
        self._add("detections", self._weigh_detections(tile, plain, evidence), origin)

    def _weigh_labels(
        self, tile: _Tile, rows: Tensor, repeats: int, plain: Probe, evidence: Evidence
    ) -> Table:
        size = tile.pixels.size
        claims = with_decoys(tile.boxes, tile.labels, rows, size, self._used, repeats, self._random)
        verdicts = evidence.judge(claims, tile.boxes)
        boxes = evidence.snapped(verdicts.boxes)
        masks = self._segment(tile, plain, boxes[: len(rows)], tile.labels[rows])
        box_ious, mask_ious = paired_iou(boxes, claims.boxes), torch.full((len(boxes),), torch.nan)
        mask_ious[: len(rows)] = _mask_ious(tile.split, tile.indices[rows], masks)
        embeddings = enumerate(plain.embed(claims.boxes))
        return {
            "kind": claims.kinds,
            "label": claims.labels,
            "index": tile.indices[claims.owners],
            "owner": torch.searchsorted(rows, claims.owners) - torch.arange(len(boxes)),
            "features": verdicts.features,
            "shape": describe_shapes(claims.boxes, size),
            "score": verdicts.scores,
            "rival": verdicts.rivals,
            "box": boxes + tile.shift,
            "box_iou": box_ious,
            "mask": self._keep(masks, torch.minimum(box_ious, mask_ious) < _CLEAR_IOU),
            "mask_iou": mask_ious,
            **{f"embedding_{number}": values.bfloat16() for number, values in embeddings},
        }

    def _weigh_detections(self, tile: _Tile, plain: Probe, evidence: Evidence) -> Table:
        found = evidence.detections
        features, has_label = evidence.describe_detections(tile.boxes, tile.labels)
        whole = torch.tensor([0, 0, *tile.split.size_of(tile.image)[::-1]])
        seams = (tile.frame + tile.shift != whole) * torch.tensor([1, 1, -1, -1]) * _SEAM_PIXELS
        is_seen = _has_centre(tile.share, found.boxes) & _holds(tile.frame + seams, found.boxes)
        lacking = (is_seen & ~has_label & _is_open(found.boxes, tile)).nonzero()[:, 0]
        masks = self._segment(tile, plain, found.boxes[lacking], found.labels[lacking])
        rows = torch.cat([lacking, (is_seen & has_label).nonzero()[:, 0]])
        return {
            "has_label": has_label[rows],
            "label": found.labels[rows],
            "features": features[rows],
            "score": found.scores[rows],
            "box": found.boxes[rows] + tile.shift,
            "mask": self._keep(masks, ~has_label[rows]),
        }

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

    def _segment(self, tile: _Tile, view: Probe, boxes: Tensor, labels: Tensor) -> list[Rle | None]:
        """Return the model's mask in each box, if both it and the data have masks."""
        head, size = self._settings.model.mask_head, tile.split.size_of(tile.image)
        masks: list[Rle | None] = [None] * len(boxes)
        can_draw = ~torch.isin(labels, torch.tensor(head.box_only_labels, dtype=torch.int64))
        rows = (can_draw & (boxes[:, 2:] - boxes[:, :2] > 1).all(1)).nonzero()[:, 0]
        if head.enabled and len(rows) and self._has_masks:
            objects = translate(view.segment(boxes[rows], labels[rows]), *tile.shift[:2].tolist())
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


def _is_open(found: Tensor, tile: _Tile) -> Tensor:
    """Return which of the boxes `found` lie on no label, in no crowd and not on no-data."""
    is_open = (box_iou(found, tile.boxes) < MATCH_IOU).all(1)
    is_open &= (2 * box_intersection(found, tile.crowds) < box_area(found)[:, None]).all(1)
    if (unseen := tile.pixels.info.get(NO_DATA)) is not None:
        is_open &= ~torch.from_numpy(no_data.lies_on(unseen, tile.pixels.size, found.numpy()))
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
