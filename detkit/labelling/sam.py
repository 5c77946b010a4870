"""Segments boxes with SAM 2 (Ravi et al., 2024), through the transformers library."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.v2 import functional as transforms

from detkit.errors import InputError, abridge, first_line
from detkit.images.bands import as_rgb
from detkit.images.parts import Window
from detkit.images.windowed import AnyImage
from detkit.ops.masks import MaskPatch, reframe_masks
from detkit.utils.extras import import_extra
from detkit.utils.files import user_path

_BOXES_AT_ONCE = 8  # each takes about 40 MB in the decoder
_LOADING = threading.Lock()  # transformers changes global state meanwhile, and then restores it


class Segmenter:
    """The SAM 2 model `name`: one of the Hugging Face hub, or a folder."""

    def __init__(self, name: str, device: torch.device) -> None:
        with _LOADING:
            self._model, self._device = _load(name).to(device), device
        self._side = self._model.config.prompt_encoder_config.image_size

    @torch.no_grad()
    def segment(
        self, image: AnyImage, window: Window, boxes: np.ndarray
    ) -> Iterator[tuple[MaskPatch, float]]:
        """Encode the `window` of `image` once, and yield each box's mask and SAM's IoU estimate.

        `boxes` [N, 4] and the masks are in the image's pixels. No mask leaves its box.
        """
        picture = as_rgb(image.resize((self._side,) * 2, Image.Resampling.BILINEAR, window))
        pixels = transforms.pil_to_tensor(picture)[None].to(self._device) / 255
        pixels = transforms.normalize(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        embeddings = self._model.get_image_embeddings(pixels)
        frame = torch.tensor([window], dtype=torch.float32)
        origin, sides = frame[0, :2].repeat(2), (frame[0, 2:] - frame[0, :2]).repeat(2)
        for own in torch.from_numpy(boxes).float().split(_BOXES_AT_ONCE):
            prompts = ((own - origin) * self._side / sides)[None].to(self._device)
            found = self._model(
                image_embeddings=embeddings, input_boxes=prompts, multimask_output=False
            )
            logits, scores = found.pred_masks[0].cpu(), found.iou_scores[0, :, 0].tolist()
            for box, grid, score in zip(own.tolist(), logits, scores, strict=True):
                x1, y1, x2, y2 = _whole_pixels(box, image.size)
                inside = torch.tensor([[x1, y1, x2, y2]], dtype=torch.float32)
                mask = reframe_masks(grid, frame, inside, (y2 - y1, x2 - x1))[0] > 0
                yield MaskPatch(mask.numpy(), y1, x1), score


def _whole_pixels(box: list[float], size: tuple[int, int]) -> Window:
    """Return the pixels whose centres are in `box`; at least one."""
    x1, y1 = (min(round(box[axis]), size[axis] - 1) for axis in (0, 1))
    return x1, y1, max(round(box[2]), x1 + 1), max(round(box[3]), y1 + 1)


def _load(name: str) -> Any:
    transformers = import_extra("transformers", "sam", "add_masks")
    source = str(path) if (path := user_path(name)).exists() else name
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the layers that only videos need
    try:
        model, keys = transformers.Sam2Model.from_pretrained(
            source, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # the hub, the config and the weights each have their own
        raise InputError(
            f"add_masks.model={name} cannot be loaded: {first_line(error)} Give a SAM 2 model of "
            "the Hugging Face hub, or a folder with its config.json and model.safetensors."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(keys["missing_keys"]):
        raise InputError(f"add_masks.model={name} is not SAM 2. It lacks {abridge(missing, 3)}.")
    return model.eval()
