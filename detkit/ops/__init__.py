"""RoIAlign and NMS with torchvision's signatures and semantics, memory-safe for any input."""

from detkit.ops.pooling import RoIAlign, multilevel_roi_align, roi_align
from detkit.ops.suppression import batched_nms, nms

__all__ = ["RoIAlign", "batched_nms", "multilevel_roi_align", "nms", "roi_align"]
