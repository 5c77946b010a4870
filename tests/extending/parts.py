"""Heads and necks as users would write them, right and wrong."""

import torch
from torch import nn
from torch.nn import functional as F


def entry(name, **arguments):
    return {"_target_": f"{__name__}.{name}", **arguments}


class Tint(nn.Module):
    def __init__(self, specs, attributes, attribute="tint"):
        super().__init__()
        self.attribute = attribute
        self.norm = nn.BatchNorm1d(4 * specs[0].channels)
        self.out = nn.Linear(4 * specs[0].channels, len(attributes[attribute]))

    def forward(self, rois):
        return self.out(self.norm(rois.pool(2).view(rois.boxes.shape[0], -1)))

    def losses(self, rois, targets):
        values, labelled = targets.attribute(self.attribute)
        return rois.mean(F.cross_entropy(self(rois), values, reduction="none"), labelled)

    def predict(self, rois):
        return {self.attribute: self(rois).argmax(1), "odds": self(rois).softmax(1)}


class Echo(nn.Module):
    """Keeps what it is handed, and gives outputs that can be told from the detections."""

    def __init__(self, specs, num_classes, attributes):
        super().__init__()
        self.given, self.scale = (specs, num_classes, attributes), nn.Parameter(torch.ones(()))

    def losses(self, rois, targets):
        self.seen = rois, targets
        with torch.no_grad():
            rois.pool(1)
        pooled = rois.pool(3) * self.scale
        return {"square": rois.mean(pooled.square()), "loss_size": rois.mean(pooled.abs())}

    def predict(self, rois):
        width = rois.boxes[:, 2] - rois.boxes[:, 0]
        outputs = {"score": width, "size": rois.labels + 1, "wide": width > 20}
        return outputs | {"map": rois.pool(6)[:, 0], "=bad": width * torch.nan}


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def losses(self, rois, targets):
        if self.fault == "attribute":
            targets.attribute("tnit")
        if self.fault == "reduced":
            rois.mean(rois.boxes.mean())
        loss = rois.boxes if self.fault == "vector" else rois.boxes.sum()
        if self.fault == "taken in training" and self.training:
            return {"box": loss}
        return {"mask" if self.fault == "taken" else "own": loss}

    def predict(self, rois):
        return {"rows": rois.boxes[:1], "list": [1]}.get(self.fault, {"same": rois.boxes})


class Neck(nn.Module):
    def __init__(self, specs, channels, first=0, extra=0, fault=None):
        super().__init__()
        self.first, self.extra, self.fault = first, extra, fault
        widths = [channels + (fault == "channels") * at for at in range(len(specs))]
        pairs = list(zip(specs, widths, strict=True))[first:]
        self.convs = nn.ModuleList(nn.Conv2d(spec.channels, width, 1) for spec, width in pairs)

    def forward(self, features):
        levels = [conv(x) for conv, x in zip(self.convs, features[self.first :], strict=True)]
        for _ in range(self.extra):
            levels.append(F.max_pool2d(levels[-1], 1, 2))
        if self.fault == "cropped":
            return [level[:, :, 1:] for level in levels]
        return levels[::-1] if self.fault == "order" else levels


class LoRA(nn.Module):
    """Shows its base layer's weight, as peft's layers do."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        if isinstance(base, nn.Linear):
            layers = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features, bias=False)
        else:
            down = nn.Conv2d(base.in_channels, 2, base.kernel_size, base.stride, base.padding)
            layers = down, nn.Conv2d(2, base.out_channels, 1)
        self.update = nn.Sequential(*layers)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.update(x)


class Viewing(nn.Module):
    """A head and a neck that need PyTorch's default memory layout."""

    def __init__(self, specs, channels=16):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(s.channels, channels, 3, padding=1) for s in specs)
        self.volume = nn.Conv3d(1, 1, 1)

    def forward(self, features):
        levels = (conv(x) for conv, x in zip(self.convs, features, strict=False))
        return [self.volume(x.view(len(x), -1).view_as(x)[:, None])[:, 0] for x in levels]

    def losses(self, rois, targets):
        return rois.mean(self.predict(rois))

    def predict(self, rois):
        return self([rois.pool(4)])[0]


class Counting(Echo):
    """Changes a buffer at each step, as a head with prototypes does."""

    def __init__(self, specs, num_classes, attributes):
        super().__init__(specs, num_classes, attributes)
        self.register_buffer("steps", torch.zeros(()))

    def losses(self, rois, targets):
        self.steps += self.training
        return {"count": rois.mean(rois.pool(1) * self.scale).square()}


class Keywords(nn.Module):
    def __init__(self, **given):
        self.specs = given["specs"]


Moved = Tint
