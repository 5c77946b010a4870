"""A timm network as a backbone that describes its own features."""

import itertools
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from detkit.errors import InputError, abridge, first_line, suggest
from detkit.models.frozen_norm import freeze_norm
from detkit.models.wiring import Wiring, parameters_behind
from detkit.settings import BackboneSettings
from detkit.structures import FeatureSpec

_FINEST_STRIDE = 4


class Backbone(nn.Module):
    """Gives one feature map for each of `specs`, from stride 4 up."""

    def __init__(self, settings: BackboneSettings, load_pretrained: bool) -> None:
        super().__init__()
        self.body = _create(settings.name, load_pretrained and settings.pretrained)
        if settings.stride_in_1x1:
            _move_strides(self.body, settings.name)
        stages = _stages(self.body)
        self.specs = [stage for stage in stages if stage.stride >= _FINEST_STRIDE]

        wiring = _probe(self.body, stages, self.specs, settings.name)
        frozen = sum(stage.stride <= 2**settings.frozen_stages for stage in stages)
        for parameter in parameters_behind(wiring.outputs[:frozen]):
            parameter.requires_grad_(False)
        feeders = wiring.sole_feeders()
        for name, norm in list(self.body.named_modules()):
            is_batch_norm = isinstance(norm, nn.BatchNorm2d) and norm.affine
            if is_batch_norm and settings.norm_eps is not None:
                norm.eps = settings.norm_eps
            if is_batch_norm and (settings.norm == "frozen" or not norm.weight.requires_grad):
                freeze_norm(self.body, name, feeders.get(name))
            elif is_batch_norm and norm.eps == 0:
                raise InputError(
                    "model.backbone.norm=batch needs a model.backbone.norm_eps above 0."
                )

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)[-len(self.specs) :]


def _move_strides(body: nn.Module, name: str) -> None:
    blocks = [block for block in body.modules() if isinstance(block, Bottleneck)]
    if not blocks:
        raise InputError(
            f"model.backbone.stride_in_1x1=true needs a ResNet with bottlenecks; {name} has none."
        )
    for block in blocks:
        block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


def _stages(body: Any) -> list[FeatureSpec]:
    info = body.feature_info
    return [FeatureSpec(*pair) for pair in zip(info.channels(), info.reduction(), strict=True)]


def backbone_specs(settings: BackboneSettings) -> list[FeatureSpec]:
    stages = _stages(_create(settings.name, pretrained=False))
    return [stage for stage in stages if stage.stride >= _FINEST_STRIDE]


def pixel_statistics(name: str) -> tuple[list[float], list[float]]:
    """The mean and the deviation that the backbone's weights were trained with."""
    described = _describe(name)
    return list(described.mean), list(described.std)


def _describe(name: str) -> Any:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = suggest(architecture, timm.list_models())
        raise InputError(f"model.backbone.name={name} is not a timm model. {hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        hint = suggest(name, timm.list_pretrained(f"{architecture}.*"))
        raise InputError(f"model.backbone.name={name} names no weights of timm. {hint}") from None


def _create(name: str, pretrained: bool | str) -> Any:
    _describe(name)
    try:
        body = timm.create_model(name, features_only=True, pretrained=pretrained is True)
    except Exception as error:  # a failed download raises errors of several libraries
        if pretrained is not True:
            raise InputError(f"model.backbone.name={name}: {first_line(error)}") from error
        raise InputError(
            f"The ImageNet weights of {name} could not be had: {first_line(error)}\n"
            f"Fetch model.safetensors from huggingface.co/timm/{name} and pass "
            "model.backbone.pretrained=FILE, or start at random with "
            "model.backbone.pretrained=false."
        ) from error
    if isinstance(pretrained, str):
        _load_file(body, name, Path(pretrained))
    return body


def _load_file(body: nn.Module, name: str, path: Path) -> None:
    where = f"model.backbone.pretrained={path}"
    if not path.is_file():
        raise InputError(f"{where}: there is no such file.")
    try:
        given = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise InputError(f"{where} is damaged, or holds more than weights.") from error
    # timm's feature extractors flatten `stages.0` to `stages_0`.
    given = {key.replace(".", "_"): value for key, value in given.items()}
    wanted, misfits = body.state_dict(), []
    for key, own in wanted.items():
        value = given.pop(key.replace(".", "_"), None)
        if isinstance(value, Tensor) and value.shape == own.shape:
            wanted[key] = value
        elif not key.endswith("num_batches_tracked"):
            misfits.append(key)
    # Further blocks of a stage mean a deeper network; the classifier is expected to be left over.
    stages = tuple(f"{stage}_" for stage, _ in body.named_children())
    misfits += [key for key in given if key.startswith(stages)]
    if misfits:
        raise InputError(f"{where} does not hold a {name}. These do not fit: {abridge(misfits)}.")
    body.load_state_dict(wanted)


def _probe(
    body: nn.Module, stages: list[FeatureSpec], used: list[FeatureSpec], name: str
) -> Wiring:
    refusal = f"model.backbone.name={name} cannot feed a feature pyramid"
    if not used or any(b.stride != 2 * a.stride for a, b in itertools.pairwise(used)):
        strides = [stage.stride for stage in stages]
        raise InputError(f"{refusal}: its strides must double, and they are {strides}.")
    side = 2 * used[-1].stride
    try:
        wiring = Wiring(body, side)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"{refusal}: it takes one image size only. {first_line(error)}") from error
    expected = [torch.Size([1, channels, *[side // stride] * 2]) for channels, stride in stages]
    if [output.shape for output in wiring.outputs] != expected:
        raise InputError(f"{refusal}: its feature maps are not [N, C, H / stride, W / stride].")
    return wiring
