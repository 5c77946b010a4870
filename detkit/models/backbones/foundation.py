"""A frozen foundation model beside the backbone, such as DINOv2 (Oquab et al., 2023).

It knows what things are from few examples, but its tokens are coarse. The convolutional backbone
supplies the edges.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.schema import FoundationSettings, PreprocessSettings
from detkit.errors import InputError
from detkit.models.backbones.timm_networks import describe
from detkit.models.backbones.weight_files import load_backbone_weights
from detkit.models.layers.init import init_normal, init_xavier
from detkit.ops.padded import is_exporting, is_exporting_onnx
from detkit.structures import FeatureSpec

JOIN_STRIDE = 16  # of the finest map that the tokens are added to
_CHANNELS = 256  # of the mixed tokens, and of the maps that replace the backbone's


class WarpedTokens(NamedTuple):
    """The tokens of whole images, with the warp that augmentation applied to those images."""

    tokens: Tensor  # [B, h, w, C], padded
    grid: Tensor  # [B, H / 16, W / 16, 2]: where each cell lies in `tokens`, for `grid_sample`


class Foundation(nn.Module):
    """Adds a frozen ViT's tokens to the backbone's maps of stride 16 and up.

    `specs` are the backbone's maps. Those past the first `kept` are no longer computed by it, and
    are made here from the last one that is. What is added starts as zero.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        settings: FoundationSettings,
        preprocess: PreprocessSettings,
        specs: Sequence[FeatureSpec],
        kept: int,
    ) -> None:
        super().__init__()
        self.settings, self.vit = settings, _create_vit(settings)
        self.reverses_colours = preprocess.channel_order == "bgr"
        own = describe(settings.name, "model.foundation.name")
        mean, std = torch.tensor([preprocess.pixel_mean, preprocess.pixel_std])[:, :, None, None]
        own_mean, own_std = torch.tensor([own.mean, own.std])[:, :, None, None]
        self.register_buffer("scale", std / own_std, persistent=False)
        self.register_buffer("shift", (mean - own_mean) / own_std, persistent=False)

        self.specs = [*specs[:kept], *(FeatureSpec(_CHANNELS, s.stride) for s in specs[kept:])]
        self.mix = init_xavier(nn.Linear(len(settings.blocks) * self.vit.embed_dim, _CHANNELS))
        self.stages = nn.ModuleList(
            init_xavier(nn.Linear(before.channels, _CHANNELS))
            for before in self.specs[kept - 1 : -1]
        )
        self.outputs = nn.ModuleList(
            init_normal(nn.Linear(_CHANNELS, spec.channels), std=0)
            for spec in self.specs
            if spec.stride >= JOIN_STRIDE
        )

    def load_pretrained(self) -> None:
        """Load the ViT's own weights, downloading them if needed."""
        name, source = self.settings.name, self.settings.pretrained
        if source:
            whole = timm.create_model(name, num_classes=0, weight_init="skip")
            load_backbone_weights(whole, name, weights_source(self.settings), "model.foundation")
            whole_state = whole.state_dict()
            self.vit.load_state_dict({key: whole_state[key] for key in self.vit.state_dict()})

    def tokens(self, images: Tensor) -> Tensor:
        """Return the tokens [B, h, w, C] that span `images`, the backbone's input [B, 3, H, W]."""
        stride, patch = self.settings.stride, self.vit.patch_embed.patch_size[0]
        size = [patch * ((side + stride // 2) // stride) for side in images.shape[2:]]
        x = F.interpolate(images, size, mode="bilinear")
        x = (x.flip(1) if self.reverses_colours else x) * self.scale + self.shift
        blocks = [number - 1 for number in self.settings.blocks]
        maps = self.vit.forward_intermediates(x, blocks, intermediates_only=True, output_fmt="NLC")
        tokens = torch.cat([F.layer_norm(own, own.shape[2:]) for own in maps], dim=2)
        return tokens.unflatten(1, (size[0] // patch, size[1] // patch))

    def forward(
        self, images: Tensor, maps: Sequence[Tensor], warped: WarpedTokens | None = None
    ) -> list[Tensor]:
        """Return one map for each of `specs`. With `warped`, the ViT does not run."""
        if warped is None:
            size = [side // JOIN_STRIDE for side in images.shape[2:]]
            x = F.interpolate(_linear(self.mix, self.tokens(images)), size, mode="bilinear")
        else:
            x = _linear(self.mix, warped.tokens)
            x = F.grid_sample(x, warped.grid, padding_mode="border", align_corners=False)
        x, maps, kept = F.gelu(x), list(maps), len(maps)
        for level, output in enumerate(self.outputs, len(self.specs) - len(self.outputs)):
            stride = self.specs[level].stride
            if level >= kept:
                below = _pool(maps[-1], stride // self.specs[level - 1].stride)
                maps.append(_linear(self.stages[level - kept], below))
            maps[level] = maps[level] + _linear(output, _pool(x, stride // JOIN_STRIDE))
        return maps


def weights_source(settings: FoundationSettings) -> str:
    """Return the file, folder or hub name of the ViT's weights."""
    if isinstance(settings.pretrained, str):
        return settings.pretrained
    return f"hf-hub:{describe(settings.name, 'model.foundation.name').hf_hub_id}"


def _pool(x: Tensor, factor: int) -> Tensor:
    """Average `x` [B, C, H, W] over squares of side `factor`, and return it as [B, h, w, C]."""
    return (F.avg_pool2d(x, factor) if factor > 1 else x).permute(0, 2, 3, 1)


def _linear(layer: Any, x: Tensor) -> Tensor:
    """Apply `layer` to `x` [B, H, W, C], and return it as [B, C, H, W]."""
    if is_exporting() and not is_exporting_onnx():
        # Inductor cannot lay out a matrix product of unknown sizes, but it can a convolution.
        return F.conv2d(x.permute(0, 3, 1, 2), layer.weight[:, :, None, None], layer.bias)
    return layer(x).permute(0, 3, 1, 2)


def _create_vit(settings: FoundationSettings) -> Any:
    """Create the frozen ViT, without the layers after its last used block."""
    where = f"model.foundation.name={settings.name}"
    describe(settings.name, "model.foundation.name")
    if not timm.models.is_model_in_modules(settings.name, ["vision_transformer"]):
        raise InputError(f"{where} is not a plain ViT, such as vit_base_patch14_dinov2.")
    vit: Any = timm.create_model(settings.name, dynamic_img_size=True, num_classes=0)
    if max(settings.blocks) > len(vit.blocks):
        raise InputError(f"{where} has {len(vit.blocks)} blocks. Lower model.foundation.blocks.")
    vit.prune_intermediate_layers([max(settings.blocks) - 1], prune_norm=True, prune_head=True)
    return vit.requires_grad_(False)
