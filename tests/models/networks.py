"""Small networks that stand in for a user's custom backbone."""

import torch
from torch import nn


class Ladder(nn.Module):
    """A stack of strided stages. `claims` are strides that it reports instead of its true ones."""

    def __init__(self, strides=(8, 16, 32), width=8, claims=None, layout="nchw", act=None):
        super().__init__()
        self.strides, self.layout = claims or list(strides), layout
        steps = [b // a for a, b in zip([1, *strides], strides, strict=False)]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width if at else 3, width, step, step), nn.BatchNorm2d(width))
            for at, step in enumerate(steps)
        )
        self.act = act or nn.ReLU()
        self.classifier = nn.Linear(width, 10)  # never called

    def forward(self, x):
        maps = [x := self.act(stage(x)) for stage in self.stages]
        if self.layout == "tokens":
            return [x.flatten(2) for x in maps]
        return [x.permute(0, 2, 3, 1) for x in maps] if self.layout == "nhwc" else maps


class Coordinates(nn.Module):
    """Each cell is the mean of the pixels that it is centred on."""

    def __init__(self, stride, kernel=None, only=None):
        super().__init__()
        self.strides, self.only = [stride], only
        self.pool = nn.AvgPool2d(kernel or stride, stride)

    def forward(self, x):
        torch._assert(self.only is None or x.shape[2:] == (self.only, self.only), "wrong size")
        return self.pool(x)


def custom(name="Ladder", **arguments):
    return {"_target_": f"tests.models.networks.{name}", **arguments}


class Flat(nn.Conv2d):
    strides = (16,)

    def __init__(self):
        super().__init__(3, 8, 16, 16)
