"""The `model.foundation` keys."""

from typing import Annotated

from pydantic import Field

from detkit.config.schema.fields import NonEmpty, default_list, section
from detkit.config.schema.traits import Auto


@section
class FoundationSettings:
    """`model.foundation`: a frozen vision transformer whose features join the backbone's."""

    enabled: Auto[bool] = False
    """Add its features to the backbone's maps of stride 16 and up. See `auto.prefer`."""
    name: str = "vit_small_patch14_dinov2"
    """The timm name of a plain ViT."""
    pretrained: bool | str = "hf-hub:facebook/dinov2-small"
    """Its weights: `hf-hub:ID`, `local-dir:DIR` or a file; `true` for timm's, `false` for none."""
    blocks: NonEmpty[Annotated[int, Field(ge=1, le=1000)]] = default_list(3, 6, 9, 12)
    """The blocks, counted from 1, whose tokens are used. Later ones are left out."""
    stride: Auto[Annotated[int, Field(ge=4, le=64)]] = 16
    """The resized pixels along one token's side. Twice as many take under a quarter of the time."""
    replaces_stages: Auto[bool] = False
    """Leave out the backbone's stages of stride 16 and up. `auto`: unless `weights` has them."""
