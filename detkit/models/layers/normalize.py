"""Input normalisation: from pixels to the backbone's input."""

import torch
from torch import Tensor, nn

from detkit.config.schema import PreprocessSettings
from detkit.structures import Images


class Normalize(nn.Module):
    """Subtracts the pixel mean, divides by the std, and zero-pads the sides to a `multiple`.

    It is part of the model so that loaders move a quarter of the bytes. It never resizes. One
    band is repeated three times, and further bands take the colours' statistics in turn.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, settings: PreprocessSettings, multiple: int) -> None:
        super().__init__()
        self.multiple = multiple
        self.takes_floats = settings.resize == "plain" or settings.levels is not None
        self.reverses_colours = settings.channel_order == "bgr" and settings.channels >= 3
        for name, values in (("mean", settings.pixel_mean), ("std", settings.pixel_std)):
            values = [values[channel % 3] for channel in range(settings.channels)]
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: Images) -> Tensor:
        pixels, sizes = images
        if self.takes_floats and pixels.is_floating_point():  # from 0 to 1
            pixels = pixels * 255
        elif pixels.dtype != torch.uint8:
            raise ValueError(f"Images.pixels must be uint8, from 0 to 255, not {pixels.dtype}")
        height, width = (self.round_up(side) for side in pixels.shape[2:])
        pixels = nn.functional.pad(
            pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2])
        )
        rows = torch.arange(height, device=pixels.device) < sizes[:, :1]  # [B, H]
        columns = torch.arange(width, device=pixels.device) < sizes[:, 1:]  # [B, W]
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        x = (pixels.to(self.mean.dtype) - self.mean) / self.std * inside
        if self.reverses_colours:
            x = x.flip(1) if len(self.mean) == 3 else torch.cat([x[:, :3].flip(1), x[:, 3:]], 1)
        return x.contiguous(memory_format=torch.channels_last)

    def round_up(self, side: int) -> int:
        return (side + self.multiple - 1) // self.multiple * self.multiple
