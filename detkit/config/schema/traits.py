"""Traits: properties of a config key, declared in its field's type, as in `Code[str]`.

A section's traits apply to every key in it.
"""

import enum
from typing import Annotated, TypeVar

T = TypeVar("T")


class Trait(enum.Flag):
    """A property of a config key. Fields use the `Annotated` aliases below."""

    AUTO = enum.auto()
    """It is `auto` in a config until `autoconfig` has chosen a value."""
    IN_CHECKPOINT = enum.auto()
    """Every checkpoint stores it."""
    ADJUSTABLE = enum.auto()
    """Trained weights do not depend on it, so it may change for prediction and on resume."""
    OUTSIDE_GRAPH = enum.auto()
    """It may change for an exported file, whose graph does not depend on it."""
    FIXED_ON_RESUME = enum.auto()
    """The weights, the optimiser's state or the order of the data depend on it."""
    INHERITED = enum.auto()
    """A new run inherits it from its starting weights."""
    INHERITED_IF_ON = enum.auto()
    """It is inherited only if true or in an `enabled` section, so a preset can add the part."""
    LAYOUT = enum.auto()
    """It decides the layers after the backbone; if it differs, a preset's weights are not used."""
    HEAD_NORM = enum.auto()
    """It names a norm layer after the backbone, where frozen and live BatchNorm both load."""
    ASSUMED = enum.auto()
    """It cannot be inferred from another framework's weights, so the user may override it."""
    INVOCATION = enum.auto()
    """It says how a command was called, so a run does not store it."""
    DATA_PATH = enum.auto()
    """It is a path to data, which a run stores as an absolute path."""
    CODE = enum.auto()
    """It names code to import, so it is never taken from a stored file alone."""
    RUN_LENGTH = enum.auto()
    """It limits the length of a run. Setting one such key clears the preset's others."""


Auto = Annotated[T, Trait.AUTO]
InCheckpoint = Annotated[T, Trait.IN_CHECKPOINT]
Adjustable = Annotated[T, Trait.ADJUSTABLE]
OutsideGraph = Annotated[T, Trait.OUTSIDE_GRAPH | Trait.ADJUSTABLE]
FixedOnResume = Annotated[T, Trait.FIXED_ON_RESUME]
Inherited = Annotated[T, Trait.INHERITED]
InheritedIfOn = Annotated[T, Trait.INHERITED_IF_ON]
Layout = Annotated[T, Trait.LAYOUT | Trait.INHERITED]
NormLayout = Annotated[T, Trait.HEAD_NORM | Trait.INHERITED]
Assumed = Annotated[T, Trait.ASSUMED]
Invocation = Annotated[T, Trait.INVOCATION]
DataPath = Annotated[T, Trait.DATA_PATH]
Code = Annotated[T, Trait.CODE]
RunLength = Annotated[T, Trait.RUN_LENGTH]
