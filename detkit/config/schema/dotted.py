"""`Settings` as flat dotted keys: listing, validation and error messages."""

import dataclasses
import difflib
import functools
import json
import operator
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pydantic

from detkit.config.schema.settings import Settings
from detkit.config.schema.traits import Trait
from detkit.errors import InputError

AUTO = "auto"


# Keys of other frameworks, whose values detkit computes itself.
_DERIVED_KEYS = ("num_classes", "num_anchors", "in_channels", "strides")


class Key(NamedTuple):
    """The schema's declaration of one dotted key."""

    default: Any
    description: str
    is_text: bool  # its value is taken from the command line verbatim
    traits: Trait
    holds_text: bool  # it is text, or lists of text
    is_number: bool  # it takes a number, and neither true nor false
    is_flag: bool  # it takes true and false, if not only those


def _walk(section: Any, prefix: str, outer: Trait) -> Iterator[tuple[str, Key]]:
    for name, field in section.__pydantic_fields__.items():
        own = (item for item in field.metadata if isinstance(item, Trait))
        traits = functools.reduce(operator.or_, own, outer)
        if dataclasses.is_dataclass(field.annotation):
            yield from _walk(field.annotation, f"{prefix}{name}.", traits)
            continue
        default = AUTO if Trait.AUTO in traits else field.get_default(call_default_factory=True)
        is_nested = typing.get_origin(field.annotation) in (dict, list)
        is_text = not is_nested and str in (field.annotation, *typing.get_args(field.annotation))
        holds_text = Trait.CODE not in traits and _mentions(field.annotation, str)
        is_flag = _mentions(field.annotation, bool)
        is_number = _mentions(field.annotation, int, float) and not is_flag
        description = field.description or ""
        yield (
            prefix + name,
            Key(default, description, is_text, traits, holds_text, is_number, is_flag),
        )


def _mentions(annotation: Any, *types: type) -> bool:
    return annotation in types or any(_mentions(a, *types) for a in typing.get_args(annotation))


@functools.cache
def keys() -> dict[str, Key]:
    """Return every config key, in the order of the schema."""
    return dict(_walk(Settings, "", Trait(0)))


def has_trait(key: str, traits: Trait) -> bool:
    """Return whether `key` is a config key with any of `traits`."""
    return key in keys() and bool(keys()[key].traits & traits)


def keys_with(traits: Trait) -> list[str]:
    """Return the keys that have any of `traits`."""
    return [key for key in keys() if has_trait(key, traits)]


def with_trait(values: Mapping[str, Any], traits: Trait) -> dict[str, Any]:
    """Return the items of `values` whose keys have any of `traits`."""
    return {key: value for key, value in values.items() if has_trait(key, traits)}


def is_auto(key: str, value: Any) -> bool:
    """Return whether `value` is an `auto` that `autoconfig` resolves."""
    return isinstance(value, str) and value == AUTO and has_trait(key, Trait.AUTO)


def without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `values` that are not left to `autoconfig`."""
    return {key: value for key, value in values.items() if not is_auto(key, value)}


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether `key` is one of `sections`, or lies inside one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def select(values: Mapping[str, Any], sections: Iterable[str]) -> dict[str, Any]:
    """Return the items of `values` whose keys are under any of `sections`."""
    sections = tuple(sections)
    return {key: value for key, value in values.items() if is_under(key, sections)}


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings or settings into values by dotted key."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = dataclasses.asdict(tree)
    flat = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in keys():
            flat.update(flatten(value, f"{key}."))
        elif value is not None or not _children(key):  # YAML reads an emptied section as null
            flat[key] = value
    return flat


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn values by dotted key into nested dictionaries: the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *path, name = key.split(".")
        functools.reduce(lambda node, part: node.setdefault(part, {}), path, tree)[name] = value
    return tree


def show(value: Any) -> str:
    """Format a value as it is typed on the command line."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_show_item, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_show_item(item)}" for name, item in value.items()) + "}"
    return json.dumps(value, default=str)


def _show_item(value: Any) -> str:
    needs_quotes = isinstance(value, str) and not set(value).isdisjoint(",[]{}")
    return '"{}"'.format(value.replace('"', '\\"')) if needs_quotes else show(value)


def _children(key: str) -> list[str]:
    return [known for known in keys() if known.startswith(f"{key}.")]


def check_key(key: str, source: str, also: Iterable[str] = ()) -> None:
    """Raise `InputError` for an unknown key, suggesting the closest in the schema or `also`."""
    if key in keys():
        return
    name = key.rpartition(".")[2]
    if children := _children(key):
        raise InputError(f"{source}: '{key}' is a section. Set a key in it, such as {children[0]}.")
    if name in _DERIVED_KEYS:
        raise InputError(
            f"{source}: '{key}' cannot be set; it follows from the data and the model."
        )

    def similarity(known: str) -> float:
        # The right name in the wrong section is as likely as a typo.
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        return whole + difflib.SequenceMatcher(None, name, known.rpartition(".")[2]).ratio()

    nearest = max([*keys(), *also], key=similarity)
    raise InputError(f"{source}: unknown key '{key}'. Did you mean '{nearest}'?")


def to_settings(values: Mapping[str, Any], sources: Mapping[str, str] | None = None) -> Settings:
    """Validate dotted `values` and build `Settings`. Errors name each key's entry in `sources`."""
    for key, value in values.items():  # pydantic would take true for 1
        if value is True and key in keys() and keys()[key].is_number:
            raise InputError(f"{key}=true: should be a number.")
    try:
        return Settings(**nest(values))
    except pydantic.ValidationError as error:
        raise InputError(_explain(error, values, sources or {})) from None


def update(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a validated copy of `settings` with the dotted `values` applied."""
    return to_settings({**flatten(settings), **values})


def _explain(
    error: pydantic.ValidationError, values: Mapping[str, Any], sources: Mapping[str, str]
) -> str:
    details_by_key: dict[str, list[Any]] = {}
    for detail in error.errors():
        # After the key come list indices and the names of a union's members.
        path = [str(part) for part in detail["loc"]]
        prefixes = (".".join(path[:length]) for length in range(1, len(path) + 1))
        key = next((prefix for prefix in prefixes if prefix in keys()), ".".join(path))
        details_by_key.setdefault(key, []).append(detail)

    lines = []
    for key, found in details_by_key.items():
        # Prefer the union member that has the right type but a wrong value.
        relevant = [detail for detail in found if not detail["type"].endswith("_type")] or found
        reasons = dict.fromkeys(_reason(detail) for detail in relevant)
        where = f"{sources[key]}: " if key in sources else ""
        what = f"{key}={show(values[key])[:200]}" if key in values else key
        lines.append(f"{where}{what}: {', or '.join(reasons)}.")
    return "\n".join(lines)


def _reason(detail: Any) -> str:
    if detail["type"] == "too_short" and detail["ctx"]["min_length"] == 1:
        return "a list cannot be empty"
    if detail["type"] == "less_than_equal":  # pydantic would write out every digit of 1e100
        limit = detail["ctx"]["le"]
        return f"should be less than or equal to {limit:{',' if isinstance(limit, int) else 'g'}}"
    text = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return text.partition(", unable to")[0].replace(" after validation", "")
