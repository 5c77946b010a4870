"""Per-object attributes, such as CVAT writes: collected as labelled, then encoded as targets."""

import array
import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from detkit.config.schema import AttributeTable
from detkit.config.schema.attributes import FLAG_VALUES, attribute_text
from detkit.data.formats.json_file import as_number

MAX_VALUES = 1000  # an attribute with more is taken to be free text
MAX_ATTRIBUTES = 1000
_NOT_LABELLED = ("", "__undefined__")  # the second is CVAT's

# These say which model drew a mask, and nothing of the object.
MASK_MARKS = ("mask_source", "mask_model", "mask_confidence")


class Column(NamedTuple):
    """One attribute, for the annotations that have it."""

    rows: np.ndarray  # int64 [N]: annotations, as an object's `row` counts them
    codes: np.ndarray  # int64 [N]: indices into `values`
    values: list[str]  # the distinct ones
    has_numbers: bool  # some were written as numbers, and not as text


class AttributeCollector:
    """Gathers each annotation's attributes while a label file is read."""

    def __init__(self) -> None:
        self._cells: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
        self._codes: dict[str, dict[str, int]] = collections.defaultdict(dict)
        self._with_numbers: set[str] = set()

    def add(self, row: int, attributes: Any) -> bool:
        """Record one annotation's attributes. Return False unless all are plain values."""
        if not isinstance(attributes, dict):
            return False
        is_usable = True
        for name, value in attributes.items():
            text, name = attribute_text(value), str(name).strip()
            if not isinstance(text, str):
                is_usable &= value is None
            elif text not in _NOT_LABELLED and value == value:  # NaN is not labelled either
                codes = self._codes[name]
                self._cells[name].extend((row, codes.setdefault(text, len(codes))))
                if type(value) in (int, float):
                    self._with_numbers.add(name)
        return is_usable

    def finish(self) -> dict[str, Column]:
        """Return the columns by name."""
        return {
            name: Column(
                np.array(cells[0::2]),
                np.array(cells[1::2]),
                list(self._codes[name]),
                name in self._with_numbers,
            )
            for name, cells in self._cells.items()
        }


def infer_table(columns: Mapping[str, Column]) -> tuple[AttributeTable, list[str]]:
    """Return the table that describes `columns`, and the names that it leaves out."""
    table: AttributeTable = {}
    columns = {name: column for name, column in columns.items() if name not in MASK_MARKS}
    for name, column in sorted(columns.items()):
        if len(table) == MAX_ATTRIBUTES:
            break
        if _is_numeric(column):
            table[name] = None
        elif set(column.values) <= set(FLAG_VALUES):
            table[name] = list(FLAG_VALUES)
        elif len(column.values) <= MAX_VALUES:
            table[name] = sorted(column.values)
    return table, sorted(columns.keys() - table.keys())


def _is_numeric(column: Column) -> bool:
    """Whether a column holds measurements. Whole numbers that are written as text are names."""
    numbers = encode_values(column.values, None)
    is_number = ~np.isnan(numbers)
    if column.has_numbers:
        return bool(is_number.any())
    return bool(is_number[column.codes].mean() > 0.9 and (numbers[is_number] % 1).any())


def encode_values(texts: list[str], listed: list[str] | None) -> np.ndarray:
    """Return float32 [N]: each text's index in `listed`, or its number. NaN if it has none."""
    if listed is None:
        numbers = np.array([as_number(text) for text in texts])
        return np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, np.nan).astype("f4")
    index = {value: at for at, value in enumerate(listed)}
    return np.array([index.get(text, math.nan) for text in texts], np.float32)
