"""Converts any bit depth and colour mode to 8-bit RGB."""

import numpy as np
from PIL import Image


def to_rgb(image: Image.Image, white_level: float | None) -> Image.Image:
    """Return `image` as 8-bit RGB. Transparent pixels become white."""
    if image.mode.startswith(("I", "F")):  # which `convert` would clip
        image = Image.fromarray(to_uint8(np.asarray(image), white_level))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():  # else the fourth channel is only padding
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_uint8(values: np.ndarray, white_level: float | None) -> np.ndarray:
    """Scale high-bit-depth or floating-point pixels to uint8, so that `white_level` becomes 255.

    Without a level, white is the top of the smallest usual bit depth that holds every value:
    cameras of 10 to 14 bits save 16-bit files, which would otherwise come out nearly black.
    """
    is_float = values.dtype.kind in "fb"
    values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if white_level is None:
        if low < -0.1 * high:  # signed data, and not just the ringing of a filter
            values, white_level = values - low, max(high - low, 1e-12)
        elif is_float and high <= 1.1:
            white_level = 1
        else:
            white_level = next((2**n - 1 for n in (8, 10, 12, 14, 16) if high < 2**n), high)
    return (values * (255 / white_level) + 0.5).clip(0, 255).astype(np.uint8)
