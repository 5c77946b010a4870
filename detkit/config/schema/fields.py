"""Building blocks of the schema: the `section` decorator and the shared field types."""

import dataclasses
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import pydantic
from pydantic import Field

T = TypeVar("T")


NonEmpty = Annotated[list[T], Field(min_length=1)]
Pair = Annotated[list[T], Field(min_length=2, max_length=2)]
Triple = Annotated[list[T], Field(min_length=3, max_length=3)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]

# Upper limits lie past what any machine can run. Each refuses a slip before it overflows or hangs.
# A key that is only ever compared, such as `train.patience`, needs none.
Count = Annotated[int, Field(gt=0, le=2**63 - 1)]
Channels = Annotated[int, Field(gt=0, le=2**16)]
Layers = Annotated[int, Field(ge=0, le=10_000)]
PoolSize = Annotated[int, Field(gt=0, le=1024)]
BatchSize = Annotated[int, Field(gt=0, le=2**16)]
Side = Annotated[int, Field(gt=0, le=10**8)]
ProposalCount = Annotated[int, Field(gt=0, le=4 * 10**8)]  # four for each detection
Factor = Annotated[float, Field(gt=0, le=1e30)]
Weight = Annotated[float, Field(ge=0, le=1e30)]
Epochs = Annotated[float, Field(gt=0, le=1e100)]

HeadNorm = Literal["none", "frozen", "batch", "group", "layer"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, validating dataclass whose attribute docstrings describe its keys."""
    config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


def default_list(*values: Any) -> Any:
    """Return a dataclass field whose default is a new list of `values`."""
    return dataclasses.field(default_factory=lambda: list(values))
