"""The keys of the commands that help with labels."""

from typing import Annotated

from pydantic import Field

from detkit.config.schema.fields import Fraction, section


@section
class AuditSettings:
    """`audit`: the search for wrong labels."""

    shown: Annotated[int, Field(ge=1, le=10_000)] = 500
    """How many suspects the page shows. `suspects.json` lists all."""


@section
class AddMasksSettings:
    """`add_masks`: masks for boxes."""

    model: Annotated[str, Field(min_length=1)] = "facebook/sam2.1-hiera-tiny"
    """A SAM 2 model: its name on the Hugging Face hub, or a folder."""
    min_confidence: Fraction = 0.5
    """A mask is kept if its confidence is above this. Any other box stays without one."""
