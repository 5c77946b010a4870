"""Wraps any network as a backbone that reports its own channels and strides."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.models import FeatureListNet
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torchvision.ops import Permute

from detkit.config.schema import BackboneSettings, FoundationSettings, PreprocessSettings
from detkit.errors import InputError, first_line
from detkit.models.backbones.autograd_trace import AutogradTrace, upstream_parameters
from detkit.models.backbones.custom import create_custom_network
from detkit.models.backbones.feature_maps import (
    as_list,
    declared_strides,
    find_reader,
    used_strides,
)
from detkit.models.backbones.foundation import JOIN_STRIDE, Foundation, WarpedTokens
from detkit.models.backbones.gradient_checkpointing import checkpoint_blocks
from detkit.models.backbones.stem import adapt_stem
from detkit.models.backbones.strided_conv import patch_strided_convolutions
from detkit.models.backbones.timm_networks import create_timm_network, describe
from detkit.models.backbones.weight_files import load_backbone_weights
from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm, freeze_norm, precompute_norms
from detkit.ops import fast_paths
from detkit.structures import FeatureSpec

log = logging.getLogger(__name__)

_BLOCK = re.compile(r"(?:^|\.)blocks[._](\d+)\.")


class Backbone(nn.Module):
    """Maps normalised images [B, `channels`, H, W] to one feature map for each of `specs`.

    H and W must be divisible by `multiple`. Stages and BatchNorm are frozen as the settings say.
    """

    def __init__(
        self, settings: BackboneSettings, load_pretrained: bool, channels: int = 3
    ) -> None:
        super().__init__()
        self.where = _where(settings)
        self.foundation: Foundation | None = None
        self.body = _create(settings, load_pretrained and settings.pretrained)
        if settings.stride_in_1x1:
            _move_strides(self.body, settings.label)
        patch_strided_convolutions(self.body)
        self.body.eval()
        native_side = None if settings.custom else describe(settings.name).input_size[1]
        self.reader = find_reader(self.body, native_side, self.where)
        if self.reader.in_tiles:
            log.info(
                "%s accepts only one image size, so it runs on each image in tiles of %d pixels.",
                *(settings.label, self.reader.unit),
            )

        trace = AutogradTrace(self.body, self.reader.sample())
        layers = _parameter_depths(self.body, trace.outputs, is_plain=len(self.specs) == 1)
        for name, parameter in self.body.named_parameters():
            # A trainable parameter that no output depends on would hang DistributedDataParallel.
            if name not in layers or layers[name].stage <= settings.frozen_stages:
                parameter.requires_grad_(False)
        self._below_top = {name: layer.below_top for name, layer in layers.items()}
        _configure_norms(self.body, trace, settings)
        self._frozen_norms = _batchable_norms(self.body)
        if settings.gradient_checkpointing:
            self._enable_checkpointing()
        if channels != 3:
            self._take_channels(channels)
        self.body.train()

    @property
    def specs(self) -> list[FeatureSpec]:
        return self.foundation.specs if self.foundation else self.reader.specs

    @property
    def multiple(self) -> int:
        return self.reader.multiple

    @property
    def has_last_stage(self) -> bool:
        """Whether `split_off_last_stage` works for this network."""
        return _has_last_stage(self.body, len(self.specs))

    def forward(self, images: Tensor, warped: WarpedTokens | None = None) -> list[Tensor]:
        maps = self._own_maps(images)
        return self.foundation(images, maps, warped) if self.foundation else maps

    def _own_maps(self, images: Tensor) -> list[Tensor]:
        is_launch_bound = fast_paths.is_enabled(images.device) and not torch.compiler.is_compiling()
        if not (is_launch_bound and self._frozen_norms):
            return self.reader(self.body, images)
        with precompute_norms(self._frozen_norms):
            return self.reader(self.body, images)

    def layers_below_top(self) -> dict[nn.Parameter, int]:
        """Return each trainable parameter's depth from the top, for layer-wise lr decay.

        The last block or stage has 1, the one before it 2, and so on.
        """
        return {
            p: self._below_top[name] for name, p in self.body.named_parameters() if p.requires_grad
        }

    def add_foundation(self, settings: FoundationSettings, preprocess: PreprocessSettings) -> None:
        """Add a foundation model, whose own weights are not loaded yet."""
        specs, kept = self.specs, len(self.specs)
        if preprocess.channels != 3:
            raise InputError(
                f"model.foundation takes one band or three, not {preprocess.channels}. "
                "Choose them with preprocess.bands, or set model.foundation.enabled=false."
            )
        if (
            specs[-1].stride % JOIN_STRIDE
            or max(self.multiple, specs[-1].stride) < settings.stride // 2
        ):
            raise InputError(
                f"model.foundation of stride {settings.stride} does not fit {self.where}, whose "
                f"strides are {[spec.stride for spec in specs]}."
            )
        if settings.replaces_stages:
            kept = sum(spec.stride < JOIN_STRIDE for spec in specs)
            if not (kept and self.has_last_stage):
                raise InputError(
                    f"The later stages of {self.where} cannot be left out. "
                    "Set model.foundation.replaces_stages=false."
                )
            self._remove_stages(self.reader.levels[kept - 1].output)
            self.reader = self.reader._replace(levels=self.reader.levels[:kept])
        self.foundation = Foundation(settings, preprocess, specs, kept)

    def _remove_stages(self, output: int) -> nn.Sequential:
        """Remove and return the layers after the network's output of this index."""
        assert isinstance(self.body, FeatureListNet)
        names, ends = list(self.body), list(self.body.return_layers)
        stages = nn.Sequential()
        for name in names[names.index(ends[output]) + 1 :]:
            stages.add_module(name, self.body.pop(name))
            self.body.return_layers.pop(name, None)
        self._frozen_norms = _batchable_norms(self.body)
        return stages

    def split_off_last_stage(self) -> nn.Sequential:
        """Remove the last stage and return it, for a C4 head.

        The map before that stage becomes the backbone's only output.
        """
        before, last = self.reader.levels[-2:]
        stage = self._remove_stages(before.output)
        side = self.multiple if self.multiple > last.stride else before.stride
        self.reader = self.reader._replace(levels=[before], unit=side, multiple=side)
        if last.channels_last:
            return nn.Sequential(Permute([0, 2, 3, 1]), stage, Permute([0, 3, 1, 2]))
        return stage

    def _take_channels(self, channels: int) -> None:
        adapt_stem(self.body, channels)
        try:
            with torch.no_grad():
                self.body(self.reader.sample()[:, [0] * channels])
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{self.where} cannot be adapted to {channels} bands: {first_line(error)}\n"
                "Choose another backbone, or one band or three with preprocess.bands."
            ) from error

    def _enable_checkpointing(self) -> None:
        trainable = [parameter for parameter in self.body.parameters() if parameter.requires_grad]
        message = f"model.backbone.gradient_checkpointing=true does not work with {self.where}"
        if not trainable:
            return
        if not checkpoint_blocks(self.body):
            raise InputError(f"{message}: it has no blocks in a Sequential or a ModuleList.")
        try:
            with torch.enable_grad():
                maps = as_list(self.body(self.reader.sample()))
                torch.autograd.grad([x.sum() for x in maps if x.requires_grad], trainable)
        except RuntimeError as error:
            raise InputError(f"{message}: {first_line(error)}") from error


class BackboneInfo(NamedTuple):
    """What is known of a backbone before its weights are loaded."""

    strides: list[int]  # of `Backbone.specs`
    blocks: int  # of a plain transformer, and 0 for any other network
    has_last_stage: bool


def inspect_backbone(settings: BackboneSettings) -> BackboneInfo:
    """Return a backbone's strides and depth, without loading its weights."""
    with torch.device("cpu" if settings.custom else "meta"):
        body = _create(settings, pretrained=False)
    strides = used_strides(body, _where(settings))
    blocks = max(_block_numbers(body).values(), default=0) if len(strides) == 1 else 0
    return BackboneInfo(strides, blocks, _has_last_stage(body, len(strides)))


def pixel_statistics(settings: BackboneSettings) -> tuple[list[float], list[float]]:
    """Return the pixel mean and standard deviation that the backbone was trained with."""
    if settings.custom:
        return PreprocessSettings().pixel_mean, PreprocessSettings().pixel_std
    described = describe(settings.name)
    return list(described.mean), list(described.std)


def _has_last_stage(body: nn.Module, levels: int) -> bool:
    """Return whether the last stage can be split off.

    Only timm's `FeatureListNet` is known to run its children in sequence.
    """
    return levels > 1 and isinstance(body, FeatureListNet)


def _where(settings: BackboneSettings) -> str:
    """Return the config key and value that name this backbone in messages."""
    return f"model.backbone.{'custom: ' if settings.custom else 'name='}{settings.label}"


def _create(settings: BackboneSettings, pretrained: bool | str) -> nn.Module:
    if settings.custom and (settings.attention_window or settings.drop_path):
        raise InputError(
            "model.backbone.attention_window and model.backbone.drop_path are for timm's models. "
            "Give your own network its arguments in model.backbone.custom."
        )
    if settings.custom:
        body = create_custom_network(settings.custom)
    else:
        body = create_timm_network(settings, download=pretrained is True)
    if isinstance(pretrained, str):
        load_backbone_weights(body, settings.label, pretrained)
    return body


def _move_strides(body: nn.Module, name: str) -> None:
    """Move each bottleneck's stride from its 3x3 convolution to the 1x1 before it."""
    blocks = [block for block in body.modules() if isinstance(block, Bottleneck)]
    if not blocks:
        raise InputError(
            f"model.backbone.stride_in_1x1=true needs a ResNet with bottlenecks; {name} has none."
        )
    for block in blocks:
        block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


class _Depth(NamedTuple):
    stage: float  # frozen if `frozen_stages` reaches this
    below_top: int


def _parameter_depths(
    body: nn.Module, outputs: Sequence[Tensor], is_plain: bool
) -> dict[str, _Depth]:
    """Return the stage and depth of each parameter that `outputs` depend on, by name."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in body.named_parameters()}
    strides = declared_strides(body)
    layers: dict[str, _Depth] = {}
    total = sum(parameter.numel() for parameter in names)
    for index in reversed(range(len(outputs))):
        upstream = [
            parameter for parameter in upstream_parameters([outputs[index]]) if parameter in names
        ]
        # HRNet's finest map depends on all its branches, so it does not mark an early stage.
        is_late = (
            strides[index] <= 4 and sum(parameter.numel() for parameter in upstream) > total / 4
        )
        level = len(outputs) - 1 if is_late else index
        layer = _Depth(max(1, (strides[level] - 1).bit_length()), len(outputs) - level)
        layers |= {names[parameter]: layer for parameter in upstream}
    numbers = _block_numbers(body)
    if is_plain and (depth := max(numbers.values(), default=0)):
        # A plain ViT's embedding counts as the stem, and each quarter of its blocks as a stage.
        return {n: _Depth(1 + 4 * numbers[n] / depth, depth + 1 - numbers[n]) for n in layers}
    return layers


def _block_numbers(body: nn.Module) -> dict[str, int]:
    """Return each parameter's transformer block, counted from 1.

    Parameters before the blocks get 0, and those after them the last block's number.
    """
    numbers, number = {}, 0
    for name, _ in body.named_parameters():
        if found := _BLOCK.search(name):
            number = int(found[1]) + 1
        numbers[name] = number
    return numbers


def _batchable_norms(body: nn.Module) -> list[FrozenBatchNorm]:
    """Return the frozen norms that `precompute_norms` can batch: those with the last one's eps."""
    norms = [module for module in body.modules() if isinstance(module, FrozenBatchNorm)]
    return [norm for norm in norms if norm.eps == norms[-1].eps]


def _configure_norms(body: nn.Module, trace: AutogradTrace, settings: BackboneSettings) -> None:
    """Set each BatchNorm's eps, and freeze those that must not learn."""
    convs = trace.foldable_convs()
    for name, norm in list(body.named_modules()):
        if not (isinstance(norm, nn.BatchNorm2d) and norm.affine):
            continue
        if settings.norm_eps is not None:
            norm.eps = settings.norm_eps
        if settings.norm == "frozen" or not norm.weight.requires_grad:
            freeze_norm(body, name, convs.get(name))
        elif norm.eps == 0:
            raise InputError("model.backbone.norm=batch needs a model.backbone.norm_eps above 0.")
