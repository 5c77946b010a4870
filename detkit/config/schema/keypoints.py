"""The keypoint head's keys, and the skeleton, flip pairs and sigmas derived from their names."""

from detkit.config.schema.fields import (
    Channels,
    Factor,
    HeadNorm,
    Layers,
    NonEmpty,
    Pair,
    PoolSize,
    Weight,
    section,
)
from detkit.config.schema.flip_pairs import find_flip_pairs, flip_indices, split_words
from detkit.config.schema.traits import Assumed, Auto, InheritedIfOn, OutsideGraph

# COCO's person keypoints with their OKS sigmas: the spread among its annotators.
_SIDED = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_SIDED |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
_SIDES = ("left", "right")
COCO_SIGMAS = {"nose": 0.026} | {f"{s}_{part}": v for part, v in _SIDED.items() for s in _SIDES}
_LIMBS = ("eye ear", "ear shoulder", "shoulder elbow", "elbow wrist", "shoulder hip", "hip knee")
_COCO_EDGES = [
    *([f"{s}_{part}" for part in limb.split()] for limb in (*_LIMBS, "knee ankle") for s in _SIDES),
    *([f"left_{part}", f"right_{part}"] for part in ("eye", "shoulder", "hip")),
    *(["nose", f"{side}_eye"] for side in _SIDES),
]
_DEFAULT_SIGMA = 0.07  # about the mean of COCO's


def numbered_points(count: int) -> list[str]:
    """Return default names for `count` unnamed keypoints."""
    return [f"point {number}" for number in range(1, count + 1)]


@section
class KeypointHeadSettings:
    """`model.keypoint_head`: Keypoint R-CNN's head, and the keypoints that it predicts."""

    enabled: bool = False
    """Keypoint R-CNN: predict the keypoints that the data labels on each object."""
    pool_size: InheritedIfOn[Assumed[PoolSize]] = 14
    """The RoIAlign output size; heatmaps are four times as large."""
    convs: InheritedIfOn[Layers] = 8
    """The number of 3x3 convolutions."""
    channels: InheritedIfOn[Channels] = 512
    """The channels of each convolution."""
    norm: InheritedIfOn[HeadNorm] = "none"
    """The normalisation after each convolution, as for `model.fpn.norm`."""
    loss_weight: Weight = 1.0
    """The weight of the keypoint loss."""
    names: Assumed[Auto[NonEmpty[str] | None]] = None
    """The keypoint names, in output order. `auto`: the data's. `null`: COCO's 17."""
    by_class: Auto[NonEmpty[list[str]] | None] = None
    """The keypoints of each class, or `null` if every class has all. `auto`: as in the data."""
    edges: OutsideGraph[Auto[list[Pair[str]] | None]] = None
    """The skeleton: keypoint pairs joined in pictures. `auto`: the data's. `null`: COCO's."""
    flip_pairs: list[Pair[str]] | None = None
    """Keypoints that swap in a flip. `null`: names that differ in left and right, or L and R."""
    sigmas: OutsideGraph[NonEmpty[Factor] | None] = None
    """The OKS sigma of each keypoint, or one for all. `null`: COCO's for its names, else 0.07."""

    def __post_init__(self) -> None:
        swapped = [name for pair in self.flip_pairs or () for name in pair]
        for key, names in (("names", self.points), ("flip_pairs", swapped)):
            if len(set(names)) < len(names):
                raise ValueError(f"{key} has '{max(names, key=names.count)}' twice")
        if self.names is None:
            return  # the data may still name them
        for key in ("by_class", "edges", "flip_pairs"):
            listed = [name for group in getattr(self, key) or () for name in group]
            if unknown := [name for name in listed if name not in self.names]:
                raise ValueError(f"{key} has '{unknown[0]}', which is not one of {self.names}")
        if self.sigmas and len(self.sigmas) not in (1, len(self.names)):
            raise ValueError(f"{len(self.sigmas)} sigmas do not fit {len(self.names)} points")

    @property
    def points(self) -> list[str]:
        """The keypoint names, which default to COCO's."""
        return self.names or list(COCO_SIGMAS)

    @property
    def edge_indices(self) -> list[tuple[int, int]]:
        """The skeleton's edges, as pairs of indices into `points`."""
        rows = {name: row for row, name in enumerate(self.points)}
        edges = _COCO_EDGES if self.edges is None else self.edges
        return [(rows[a], rows[b]) for a, b in edges if a in rows and b in rows]

    @property
    def flip_indices(self) -> list[int]:
        """For each keypoint, the index of its flip pair, or its own if it has none."""
        pairs = find_flip_pairs(self.points) if self.flip_pairs is None else self.flip_pairs
        return flip_indices(self.points, pairs)

    @property
    def point_sigmas(self) -> list[float]:
        """The OKS sigma of each keypoint."""
        if self.sigmas:
            return self.sigmas * (len(self.points) // len(self.sigmas))
        names = ("_".join(split_words(name)) for name in self.points)
        return [COCO_SIGMAS.get(name, _DEFAULT_SIGMA) for name in names]
