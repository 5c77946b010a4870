"""A plain vision transformer as a backbone, as in ViTDet (Li et al., 2022)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_GLOBAL_BLOCKS = 4


class PlainViT(nn.Module):
    """Wraps a timm ViT, and returns its last block's patch tokens as one feature map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # The layers after the last norm are only for classification.
        model.prune_intermediate_layers(1, prune_norm=False, prune_head=True)
        self.model = model
        self.strides = [model.feature_info[-1]["reduction"]]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(images, 1, norm=True, intermediates_only=True)


class WindowedViT(PlainViT):
    """A ViT with window attention in all but four evenly spaced blocks, and the same weights."""

    def __init__(self, model: Any, window: int) -> None:
        super().__init__(model)
        self.window = window
        depth = len(model.blocks)
        self.global_blocks = {depth * (n + 1) // _GLOBAL_BLOCKS - 1 for n in range(_GLOBAL_BLOCKS)}

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.model.patch_embed(images)  # [B, H, W, C]
        grid, count = patches.shape[1:3], self.model.num_prefix_tokens
        x = self.model.norm_pre(self.model._pos_embed(patches))
        for number, block in enumerate(self.model.blocks):
            if number in self.global_blocks:
                x = block(x)
            else:
                x = self._in_windows(block, x[:, :count], x[:, count:].unflatten(1, grid))
        return [self.model.norm(x[:, count:]).unflatten(1, grid).permute(0, 3, 1, 2)]

    def _in_windows(self, block: nn.Module, prefix: Tensor, patches: Tensor) -> Tensor:
        """Run `block` on windows of `patches` [B, H, W, C], and return all tokens as [B, T, C].

        Each window gets a copy of the class and register tokens, and the copies are then averaged.
        """
        (batch, height, width, channels), side = patches.shape, self.window
        rows, columns = (height + side - 1) // side, (width + side - 1) // side
        x = F.pad(patches, (0, 0, 0, columns * side - width, 0, rows * side - height))
        x = x.reshape(batch, rows, side, columns, side, channels).transpose(2, 3)
        x = x.reshape(batch, rows * columns, side * side, channels)
        x = torch.cat([prefix[:, None].expand(-1, rows * columns, -1, -1), x], dim=2)
        x = block(x.flatten(0, 1)).reshape(x.shape)
        prefix, x = x.split([prefix.shape[1], side * side], dim=2)
        x = x.reshape(batch, rows, columns, side, side, channels).transpose(2, 3)
        x = x.reshape(batch, rows * side, columns * side, channels)
        x = F.pad(x, (0, 0, 0, width - columns * side, 0, height - rows * side))
        return torch.cat([prefix.mean(1), x.flatten(1, 2)], dim=1)
