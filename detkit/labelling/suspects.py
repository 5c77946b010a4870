"""`Suspect`: a label that may be wrong or missing, with the model's proposal."""

from typing import Any, NamedTuple

import numpy as np

from detkit.data.editing import Rle
from detkit.data.split import Split
from detkit.labelling.fixes import Bbox, Fix, Label, Proposal

KINDS = ("missing", "class", "location", "spurious")  # the last three as in `decoys`


class Suspect(NamedTuple):
    """One finding of an audit."""

    kind: str
    score: float  # from 0 to 1: how suspect it is
    role: str
    image: int
    subject: int | None  # the index in the split's `objects`; None for a missing object
    label: int  # the proposed class
    box: np.ndarray | None = None  # the proposed x1, y1, x2, y2, if the shape is to change
    mask: Rle | None = None
    confidence: float = 1  # the model's, in that shape

    def record(self, split: Split) -> dict[str, Any]:
        """Return the entry of `suspects.json`."""
        label = self._label(split)
        return {
            "kind": self.kind,
            "image": str(split.names[self.image]),
            "annotation_id": label and label.annotation_id,
            "bbox": list(label.bbox if label else self._bbox() or ()),
            "score": round(self.score, 4),
        }

    def fix(self, split: Split, model: str) -> Fix:
        """Return the correction that `model` proposes."""
        proposal = Proposal(split.classes[self.label].name, self._bbox())
        if self.mask:
            proposal.segmentation, proposal.model = self.mask, model
            proposal.confidence = round(self.confidence, 3)
        name, kept = str(split.names[self.image]), None if self.kind == "spurious" else proposal
        return Fix(self.role, name, self._label(split), kept, split.id_of(self.image))

    def _label(self, split: Split) -> Label | None:
        if self.subject is None:
            return None
        own = split.objects[self.subject]
        name, id = split.classes[own["label"]].name, split.annotation_id(own["row"])
        return Label(name, tuple(own["bbox"].tolist()), id)

    def _bbox(self) -> Bbox | None:
        if self.box is None:
            return None
        bbox = np.r_[self.box[:2], (self.box[2:] - self.box[:2]).clip(0.01)]
        return tuple(bbox.round(2).tolist())
