"""`train.compile=true`: compiles the losses to a few static graphs, replayed as CUDA graphs."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from detkit.data.pipeline.padding import MAX_CANVASES
from detkit.errors import InputError, first_line
from detkit.structures import Images, Targets
from detkit.utils import torch_private

log = logging.getLogger(__name__)


class CompiledLosses(nn.Module):
    """Compiles `model` for the first few batch shapes, and runs any further shape eagerly."""

    def __init__(self, model: nn.Module, cuda_graphs: bool) -> None:
        super().__init__()
        self.model = model
        mode = "reduce-overhead" if cuda_graphs else None
        self._compiled = torch.compile(model.forward, dynamic=False, mode=mode)
        self._shapes: set[Any] = set()
        self._has_warned = False

    def forward(
        self, images: Images, targets: Targets, *slots: Tensor, **further: Any
    ) -> dict[str, Tensor]:
        shape = tuple(None if part is None else part.shape for part in (*images, *targets))
        if shape not in self._shapes and not self._admit(shape, images):
            return self.model(images, targets, *slots, **further)
        for rows in slots:
            torch_private.mark_length_dynamic(rows)
        torch.compiler.cudagraph_mark_step_begin()
        try:
            with torch_private.whole_graph_compilation():
                return self._compiled(images, targets, *slots, **further)
        except torch_private.CompileError as error:
            raise InputError(
                f"PyTorch cannot compile the step here: {first_line(error)}\n"
                "Set train.compile=false."
            ) from error

    def _admit(self, shape: Any, images: Images) -> bool:
        """Register a new batch shape for compilation. Return False once the limit is reached."""
        if len(self._shapes) < MAX_CANVASES:
            self._shapes.add(shape)
            log.info("Compiling the step for a canvas of %d x %d.", *images.pixels.shape[2:])
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The step has been compiled for %d batch shapes, and others run uncompiled. "
                "A transform that enlarges images or adds objects can cause this.",
                MAX_CANVASES,
            )
        return False
