"""A module whose parts were sized to fit each other."""

from typing import Any

from torch import nn


class Sealed(nn.Module):
    """Refuses a new or swapped part once `seal` has been called.

    A swapped part either fails with a reshape error far from its cause, or trains quietly into a
    checkpoint whose settings no longer describe it.
    """

    def seal(self) -> None:
        self._sealed = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__dict__.get("_sealed") and (isinstance(value, nn.Module) or name in self._modules):
            raise self.refusal(name)
        super().__setattr__(name, value)

    def refusal(self, name: str) -> AttributeError:
        return AttributeError(
            f"{type(self).__name__}.{name} cannot be replaced: the anchors, the heads and the "
            "backbone are built together so that they fit. Build a new model with other settings, "
            'such as detkit.build_model(preset, {"model.anchors.aspect_ratios": [0.2, 1, 5]}, '
            "num_classes=3). To keep trained weights, start a run with weights=CHECKPOINT."
        )
