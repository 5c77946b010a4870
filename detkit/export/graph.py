"""The graph that every format exports: from one image to its detections, by the model's code."""

import contextlib

import torch
from torch import Tensor, nn

from detkit.config.schema import PreprocessSettings
from detkit.export.bicubic import BicubicByProducts
from detkit.export.resizing import plan_resizing, resize_to_canvas
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.postprocess import rescale_detections
from detkit.ops.padded import is_exporting_onnx
from detkit.structures import FINE_MASK_OUTPUTS, Images, Size, named_outputs


class ExportGraph(nn.Module):
    """Resizes a uint8 image [H, W, 3], runs the model, and rescales the detections to the image.

    The outputs are the fields of `Detections` without the batch axis, with `count` in place of
    `valid`. With `preprocess.levels`, the image is float32 [H, W, C], and holds raw values.
    """

    def __init__(self, model: RCNN, settings: PreprocessSettings, fixed_size: Size | None) -> None:
        super().__init__()
        self.model, self.settings, self.fixed_size = model, settings, fixed_size
        multiple = model.normalize.multiple
        model.normalize.takes_floats = True  # TensorRT has uint8 only as an input
        # Made before the trace, a plan is a constant, and so is the size of every feature map.
        self.plan = fixed_size and plan_resizing(torch.tensor(fixed_size), settings, multiple)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        size = torch.stack([torch.full((), side, dtype=torch.int64) for side in image.shape[:2]])
        plan = self.plan or plan_resizing(size, self.settings, self.model.normalize.multiple)
        if self.settings.levels:
            image = self._apply_levels(image)
        images = Images(resize_to_canvas(image, plan)[None], plan.size[None])
        with BicubicByProducts() if is_exporting_onnx() else contextlib.nullcontext():
            found = self.model.predict(images)
        factors = (size.float() / plan.size.float()).flip(0).repeat(2)
        found = rescale_detections(found, factors[None], size[None])

        # The valid rows first, in their order. No ranks tie, as OpenVINO's TopK would shuffle them.
        limit = found.valid.shape[1]
        rows = (found.valid[0].float() * limit - torch.arange(limit)).topk(limit).indices
        valid = found.valid[0, rows]
        outputs = {}
        for name, field in named_outputs(found).items():
            if name == "valid":
                outputs["count"] = valid.sum()
            else:
                is_valid = valid.reshape(-1, *[1] * (field.ndim - 2))
                outputs[name] = torch.where(is_valid, field[0].index_select(0, rows), 0)
        if fine := found.fine_masks:
            coefficients = fine.coefficients[0].index_select(0, rows)
            own = (
                torch.where(valid[:, None, None, None], coefficients, 0),
                fine.bases[0],
                factors[:2],
            )
            outputs |= zip(FINE_MASK_OUTPUTS, own, strict=True)
        return outputs

    def _apply_levels(self, values: Tensor) -> Tensor:
        """Return the chosen bands, scaled from 0 to 255. NaN is black."""
        levels = self.settings.levels or []
        black = torch.tensor([black for black, _ in levels], dtype=torch.float32)
        span = torch.tensor([white - black for black, white in levels], dtype=torch.float32)
        values = values.index_select(2, torch.tensor(self.settings.band_indices))
        return torch.where(values > black, (values - black) / span, 0).clamp(max=1) * 255

    def example(self) -> Tensor:
        """Return a blank input to trace with."""
        shape = (*(self.fixed_size or (120, 160)), self.settings.input_bands)
        return torch.zeros(shape, dtype=torch.float32 if self.settings.levels else torch.uint8)
