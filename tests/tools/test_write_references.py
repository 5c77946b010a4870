"""The API reference's generator, on a small made-up package."""

import pytest
from write_references import api_reference, load_package, missing_docs, public_names

SOURCE = '''
from typing import NamedTuple

__all__ = ["Handle", "Model", "Pair", "fit"]


def fit(data: list[int], *, lr: float = 0.1) -> dict[str, float]:
    """Fit a model.

    Args:
        data: [N]: the samples.
        rate: A name that is gone.

    Returns:
        Scalars: the losses
        by name.

    Raises:
        ValueError: There is no data.
    """


class _Fields(NamedTuple):
    first: int
    second: int | None = None


class Pair(_Fields):
    """Two numbers.

    Attributes:
        first: The first.
    """


class Handle:
    """Made by `fit`."""

    def __init__(self, secret: int) -> None:
        """Internal."""

class Base:
    def inherited(self) -> None: ...


class Model(Base):
    """A model."""

    def __init__(self, width: int) -> None: ...

    @property
    def depth(self) -> int:
        """The number of layers."""

    def predict(self) -> int: ...

    def _private(self) -> None: ...
'''


@pytest.fixture
def package(tmp_path):
    (tmp_path / "sample.py").write_text(SOURCE)
    return load_package("sample", tmp_path)


def test_the_page_has_signatures_and_sections_but_nothing_inherited_or_private(package):
    page = api_reference([package])
    for text in (
        "| [`sample.fit`](#samplefit) | Fit a model. |",
        "fit(data: list[int], *, lr: float = 0.1) -> dict[str, float]",
        "- `data`: [N]: the samples.",
        "**Returns:** Scalars: the losses\nby name.",
        "- `ValueError`: There is no data.",
        "class Pair(NamedTuple):\n    first: int\n    second: int | None = None",
        "class Model(width: int)",
        "- `depth`: The number of layers.",
        "#### `Model.predict`",
    ):
        assert text in page
    assert not [word for word in ("inherited", "_private", "_Fields", "secret") if word in page]


def test_absent_and_stale_documentation_is_reported(package):
    found = {line for item in public_names(package).items() for line in missing_docs(*item)}
    assert found == {
        "sample.fit does not document `lr`",
        "sample.fit documents `rate`, which it does not have",
        "sample.Pair does not document `second`",
        "sample.Model does not document `width`",
        "sample.Model.predict has no docstring",
        "sample.Model.predict has no Returns or Yields section",
    }
