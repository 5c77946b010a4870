"""The table of per-object attributes: each one's values by name, or None if it is numeric."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from detkit.config.schema.fields import NonEmpty

AttributeTable = dict[str, list[str] | None]
FLAG_VALUES = ["false", "true"]


def attribute_text(value: Any) -> Any:
    """Return a value as the table lists it, so that true and "True", or 3.0 and 3, are equal."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float):
        return value
    text = str(value).strip()
    return text.lower() if text.lower() in FLAG_VALUES else text


def _refuse_duplicates(values: list[str]) -> list[str]:
    if len(set(values)) < len(values):
        raise ValueError(f"the value '{max(values, key=values.count)}' is listed twice")
    return values


AttributeValues = Annotated[
    NonEmpty[Annotated[str, BeforeValidator(attribute_text)]], AfterValidator(_refuse_duplicates)
]
