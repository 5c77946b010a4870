"""Any network as a backbone that describes its own features."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from timm.models import FeatureListNet
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torchvision.ops import Permute

from detkit.config.schema import BackboneSettings, PreprocessSettings
from detkit.errors import InputError, first_line
from detkit.models.backbones.autograd_trace import AutogradTrace, parameters_behind
from detkit.models.backbones.custom import create_custom_network
from detkit.models.backbones.feature_maps import as_list, find_reader, own_strides, used_strides
from detkit.models.backbones.gradient_checkpointing import checkpoint_blocks
from detkit.models.backbones.strided_conv import patch_strided_convolutions
from detkit.models.backbones.timm_networks import create_timm_network, describe
from detkit.models.backbones.weight_files import load_file
from detkit.models.layers.frozen_batch_norm import FrozenBatchNorm, freeze_norm, precompute_norms
from detkit.ops import fast_paths
from detkit.structures import FeatureSpec

log = logging.getLogger(__name__)

_BLOCK = re.compile(r"(?:^|\.)blocks[._](\d+)\.")


class Backbone(nn.Module):
    """Gives one feature map for each of `specs`, for images whose sides are a `multiple`."""

    def __init__(self, settings: BackboneSettings, load_pretrained: bool) -> None:
        super().__init__()
        self.where = _where(settings)
        self.body = _create(settings, load_pretrained and settings.pretrained)
        if settings.stride_in_1x1:
            _move_strides(self.body, settings.label)
        patch_strided_convolutions(self.body)
        self.body.eval()
        native_side = None if settings.custom else describe(settings.name).input_size[1]
        self.reader = find_reader(self.body, native_side, self.where)
        if self.reader.in_tiles:
            log.info(
                "%s takes one image size only, so it sees each image in tiles of %d pixels.",
                *(settings.label, self.reader.unit),
            )

        wiring = AutogradTrace(self.body, self.reader.sample())
        layers = _layers(self.body, wiring.outputs, is_plain=len(self.specs) == 1)
        for name, parameter in self.body.named_parameters():
            # One that no map depends on would leave DistributedDataParallel waiting.
            if name not in layers or layers[name].stage <= settings.frozen_stages:
                parameter.requires_grad_(False)
        self._below_top = {name: layer.below_top for name, layer in layers.items()}
        _settle_norms(self.body, wiring, settings)
        self._frozen_norms = _like_norms(self.body)
        if settings.gradient_checkpointing:
            self._recompute()
        self.body.train()

    @property
    def specs(self) -> list[FeatureSpec]:
        return self.reader.specs

    @property
    def multiple(self) -> int:
        return self.reader.multiple

    @property
    def has_last_stage(self) -> bool:
        """Whether that can be split off."""
        return _has_last_stage(self.body, len(self.specs))

    def forward(self, images: Tensor) -> list[Tensor]:
        is_launch_bound = fast_paths.are_on(images.device) and not torch.compiler.is_compiling()
        if not (is_launch_bound and self._frozen_norms):
            return self.reader(self.body, images)
        with precompute_norms(self._frozen_norms):
            return self.reader(self.body, images)

    def layers_below_top(self) -> dict[nn.Parameter, int]:
        """For layer-wise rate decay: 1 for the last block or stage, 2 for the one before."""
        return {
            p: self._below_top[name] for name, p in self.body.named_parameters() if p.requires_grad
        }

    def split_off_last_stage(self) -> nn.Sequential:
        """Takes out the layers after the last map but one, which is then the only map."""
        assert isinstance(self.body, FeatureListNet)
        before, last = self.reader.levels[-2:]
        names, ends = list(self.body), list(self.body.return_layers)
        stage = nn.Sequential()
        for name in names[names.index(ends[before.output]) + 1 :]:
            stage.add_module(name, self.body.pop(name))
            self.body.return_layers.pop(name, None)
        self._frozen_norms = _like_norms(self.body)
        side = self.multiple if self.multiple > last.stride else before.stride
        self.reader = self.reader._replace(levels=[before], unit=side, multiple=side)
        if last.channels_last:
            return nn.Sequential(Permute([0, 2, 3, 1]), stage, Permute([0, 3, 1, 2]))
        return stage

    def _recompute(self) -> None:
        learning = [parameter for parameter in self.body.parameters() if parameter.requires_grad]
        refusal = f"model.backbone.gradient_checkpointing=true does not work with {self.where}"
        if not learning:
            return
        if not checkpoint_blocks(self.body):
            raise InputError(f"{refusal}: it has no blocks in a Sequential or a ModuleList.")
        try:
            with torch.enable_grad():
                maps = as_list(self.body(self.reader.sample()))
                torch.autograd.grad([x.sum() for x in maps if x.requires_grad], learning)
        except RuntimeError as error:
            raise InputError(f"{refusal}: {first_line(error)}") from error


class Outline(NamedTuple):
    strides: list[int]  # of `Backbone.specs`
    blocks: int  # of a plain transformer, and 0 for any other network
    has_last_stage: bool


def outline(settings: BackboneSettings) -> Outline:
    """What can be told without weights."""
    with torch.device("cpu" if settings.custom else "meta"):
        body = _create(settings, pretrained=False)
    strides = used_strides(body, _where(settings))
    blocks = max(_block_numbers(body).values(), default=0) if len(strides) == 1 else 0
    return Outline(strides, blocks, _has_last_stage(body, len(strides)))


def pixel_statistics(settings: BackboneSettings) -> tuple[list[float], list[float]]:
    """The mean and the deviation that the backbone's weights were trained with."""
    if settings.custom:
        return PreprocessSettings().pixel_mean, PreprocessSettings().pixel_std
    described = describe(settings.name)
    return list(described.mean), list(described.std)


def _has_last_stage(body: nn.Module, levels: int) -> bool:
    """Only this kind of timm's networks is known to run its parts one after the other."""
    return levels > 1 and isinstance(body, FeatureListNet)


def _where(settings: BackboneSettings) -> str:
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
        load_file(body, settings.label, Path(pretrained).expanduser())
    return body


def _move_strides(body: nn.Module, name: str) -> None:
    blocks = [block for block in body.modules() if isinstance(block, Bottleneck)]
    if not blocks:
        raise InputError(
            f"model.backbone.stride_in_1x1=true needs a ResNet with bottlenecks; {name} has none."
        )
    for block in blocks:
        block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


class _Layer(NamedTuple):
    stage: float  # frozen if `frozen_stages` reaches this
    below_top: int


def _layers(body: nn.Module, outputs: Sequence[Tensor], is_plain: bool) -> dict[str, _Layer]:
    """By name, the place of each parameter that `outputs` depend on."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in body.named_parameters()}
    strides = own_strides(body)
    layers: dict[str, _Layer] = {}
    total = sum(parameter.numel() for parameter in names)
    for at in reversed(range(len(outputs))):
        behind = [parameter for parameter in parameters_behind([outputs[at]]) if parameter in names]
        # HRNet's fine map comes out of all its branches, so it ends no early stage.
        is_late = strides[at] <= 4 and sum(parameter.numel() for parameter in behind) > total / 4
        own = len(outputs) - 1 if is_late else at
        layer = _Layer(max(1, (strides[own] - 1).bit_length()), len(outputs) - own)
        layers |= {names[parameter]: layer for parameter in behind}
    numbers = _block_numbers(body)
    if is_plain and (depth := max(numbers.values(), default=0)):
        # Its embedding stands for the stem, and each quarter of its blocks for a stage.
        return {n: _Layer(1 + 4 * numbers[n] / depth, depth + 1 - numbers[n]) for n in layers}
    return layers


def _block_numbers(body: nn.Module) -> dict[str, int]:
    """From 1, by parameter. What comes before the blocks has 0, and what follows joins the last."""
    numbers, number = {}, 0
    for name, _ in body.named_parameters():
        if found := _BLOCK.search(name):
            number = int(found[1]) + 1
        numbers[name] = number
    return numbers


def _like_norms(body: nn.Module) -> list[FrozenBatchNorm]:
    """The frozen norms that can be worked out together: those with the epsilon of the last."""
    norms = [module for module in body.modules() if isinstance(module, FrozenBatchNorm)]
    return [norm for norm in norms if norm.eps == norms[-1].eps]


def _settle_norms(body: nn.Module, wiring: AutogradTrace, settings: BackboneSettings) -> None:
    feeders = wiring.sole_feeders()
    for name, norm in list(body.named_modules()):
        if not (isinstance(norm, nn.BatchNorm2d) and norm.affine):
            continue
        if settings.norm_eps is not None:
            norm.eps = settings.norm_eps
        if settings.norm == "frozen" or not norm.weight.requires_grad:
            freeze_norm(body, name, feeders.get(name))
        elif norm.eps == 0:
            raise InputError("model.backbone.norm=batch needs a model.backbone.norm_eps above 0.")
