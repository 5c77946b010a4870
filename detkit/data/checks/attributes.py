"""Checks a split's attributes against a model's table, and encodes them as training targets."""

import dataclasses

import numpy as np

from detkit.config.schema import AttributeTable
from detkit.data.attributes import encode_values
from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.errors import suggest


def encode_attributes(
    split: Split, table: AttributeTable, problems: Problems, is_training: bool
) -> Split:
    """Return `split` with `attribute_targets` for `table`. Training needs every attribute."""
    rows = split.non_crowd["row"]
    targets = np.full((rows.max(initial=0) + 1, len(table)), np.nan, np.float32)
    for at, (name, listed) in enumerate(table.items()):
        if (column := split.attributes.get(name)) is not None:
            is_used = np.isin(column.rows, rows)
            codes = column.codes[is_used]
            encoded = encode_values(column.values, listed)[codes]
            targets[column.rows[is_used], at] = encoded
            unknown = codes[np.isnan(encoded)]
            examples = (f"{name}={column.values[code]}" for code in np.unique(unknown))
            problems.add(split.file, "attribute_unknown", examples, len(unknown))
        elif is_training:
            hint = suggest(name, split.attributes) if split.attributes else "It has none."
            problems.add(split.file, "attribute_absent", [f"'{name}'. {hint}"])
    return dataclasses.replace(split, attribute_targets=targets)
