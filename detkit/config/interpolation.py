"""Interpolation: finding `${...}` and `???` in values, and resolving them after composition."""

import dataclasses
import datetime
import difflib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from detkit.config import presets, resolvers, schema
from detkit.config.resolvers import OPENING, PREFIX
from detkit.errors import InputError, first_line

log = logging.getLogger(__name__)

_NAME = re.compile(r"\s*([\w.\[\]-]*)\s*(:|\}|\$\{)")


@dataclasses.dataclass(frozen=True)
class Interpolation:
    """An unresolved value in OmegaConf's syntax, and the file or command line that it came from."""

    text: str
    source: str


@dataclasses.dataclass(frozen=True)
class Missing:
    """A `???` in the file `source`, which another layer must replace."""

    source: str


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested lists and mappings with `change` applied to each scalar."""
    if isinstance(value, Mapping):
        return {name: map_leaves(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the path and the value of each scalar in nested lists and mappings."""
    if isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*path, name))
    else:
        yield path, value


def escape(value: Any) -> Any:
    """Escape all text in `value`, so that OmegaConf resolves it to itself."""
    return map_leaves(
        value, lambda leaf: OPENING.sub(r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf
    )


def insert_after_openings(text: str, before: str, inserted: str) -> str:
    """Insert text at the start of each unescaped interpolation that begins with `before`."""
    pattern = rf"(?<!\\)((?:\\\\)*\$\{{\s*)(?={re.escape(before)})"
    return re.sub(pattern, lambda match: match[1] + inserted, text)


def mark_override(key: str, text: str, source: str) -> str | Interpolation:
    """Return the text of an override as it is, or as an `Interpolation` if it holds one.

    Overrides are often paths, which may contain `${`. So an existing path is literal, and
    elsewhere `${name}` is an interpolation only if the name is, or resembles, a key or a resolver.
    """
    if "${" not in text or is_existing_path(text, text.rindex("${")):
        return text
    resolvers.check_written([text], f"{source}: {key}")
    parts, position, is_literal = [], 0, True
    while opening := OPENING.search(text, position):
        end = resolvers.closing_brace(text, opening.end())
        if end and _is_reference(text[opening.end() : end]):
            parts.append(text[position:end])
            position, is_literal = end, False
        else:
            if end:
                name = text[opening.end() - 2 : end]
                log.warning("%s: %s in %s names no config key, so it is text.", source, name, key)
            parts.append(text[position : opening.start()] + escape(opening[0]))
            position = opening.end()
    return text if is_literal else Interpolation("".join(parts) + text[position:], source)


def is_existing_path(text: str, index: int) -> bool:
    """Return whether the path `text` exists up to the end of its component at `index`."""
    component = re.split(r"/" if os.sep == "/" else r"[/\\]", text[index:])[0]
    return os.path.lexists(os.path.expanduser(text[:index] + component))  # noqa: PTH111


def _is_reference(body: str) -> bool:
    from omegaconf import OmegaConf

    if not (match := _NAME.match(body)):
        return False
    name = match[1]
    if match[2] == ":":
        return name == "now" or name.startswith("oc.") or OmegaConf.has_resolver(name)
    sections = {key.partition(".")[0] for key in schema.keys() if "." in key}
    first, *rest = re.split(r"[.\[]", name)
    if rest and (not first or first in sections or first in schema.keys()):
        return True
    names = [*schema.keys(), "config", *(set(presets.groups()) - sections)]
    return bool(difflib.get_close_matches(name, names, n=1, cutoff=0.75))


def resolve(
    user: Mapping[str, Any],
    others: Mapping[str, Any],
    on_reference: Callable[[str, str], None],
    now: datetime.datetime,
) -> dict[str, Any]:
    """Return the items of `user` that hold interpolations, resolved.

    Args:
        user: The user's values by dotted key, among which are `Interpolation`s.
        others: The values of all other keys.
        on_reference: Called with the referring key and the key that it refers to, unless the user
            gave that a definite value. It may raise `InputError` to refuse the reference.
        now: The time that `${now:...}` formats.
    """
    pending = [
        (key, path, leaf)
        for key, value in user.items()
        for path, leaf in leaves(value)
        if isinstance(leaf, Interpolation)
    ]
    if not pending:
        return {}
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    _check_syntax(pending)
    definite = schema.without_auto(user)
    indirect = {key: value for key, value in {**others, **user}.items() if key not in definite}
    refusals: list[InputError] = []  # kept aside, as OmegaConf rewrites a resolver's errors

    def lookup(target: str) -> Any:
        try:
            on_reference(key, target)
        except InputError as refusal:
            refusals.append(refusal)
            raise
        value = indirect[target]
        return OmegaConf.create(escape(value)) if isinstance(value, list | dict) else value

    tree = {name: f"${{{PREFIX}lookup:{name}}}" for name in indirect}
    tree |= {name: map_leaves(value, _to_omegaconf) for name, value in definite.items()}
    resolved = {key: map_leaves(user[key], lambda leaf: leaf) for key, *_ in pending}
    own = {"lookup": lookup, "now": lambda pattern: now.strftime(str(pattern))}
    with resolvers.registered(", ".join(dict.fromkeys(leaf.source for *_, leaf in pending)), own):
        root: Any = None
        for key, path, leaf in pending:
            try:
                root = root or OmegaConf.create(schema.nest(tree), flags={"allow_objects": True})
                value = root
                for name in (*key.split("."), *path):
                    value = value[name]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
            except (OmegaConfBaseException, RecursionError) as error:
                where = f"{leaf.source}: {key}={leaf.text}"
                raise _explain(where, refusals[0] if refusals else error) from None
            if isinstance(value, str) and f"${{{PREFIX}" in value:
                raise InputError(
                    f"{leaf.source}: {key}={leaf.text} puts a whole section into text. "
                    "Name one of its keys."
                )
            parent, name = resolved, key
            for part in path:
                parent, name = parent[name], part
            parent[name] = value
    for key, value in resolved.items():
        if schema.keys()[key].is_text and type(value) in (int, float):
            resolved[key] = str(value)
    return resolved


def _to_omegaconf(leaf: Any) -> Any:
    if isinstance(leaf, Interpolation):
        return resolvers.metered(insert_after_openings(leaf.text, "now:", PREFIX))
    return escape(leaf)


def _check_syntax(pending: list[tuple[str, tuple[Any, ...], Interpolation]]) -> None:
    from omegaconf import grammar_parser
    from omegaconf.errors import GrammarParseError

    for key, _, leaf in pending:
        try:
            grammar_parser.parse(leaf.text)
        except (GrammarParseError, RecursionError) as error:
            raise InputError(
                f"{leaf.source}: {key}={leaf.text} is not a valid interpolation: "
                f"{first_line(error)}. Write \\${{ for a literal ${{."
            ) from None


def _explain(where: str, error: Exception) -> InputError:
    reason = str(error) if isinstance(error, InputError) else first_line(error)
    if isinstance(error, RecursionError) or re.search("Recursi|to parent node", reason):
        return InputError(f"{where} leads to a cycle of interpolations. Give one key a value.")
    unknown = re.search(r"Interpolation key '(\w.*)' not found", reason)
    if unknown and not schema.is_under(unknown[1].partition("[")[0], schema.keys()):
        try:
            schema.check_key(unknown[1], where)
        except InputError as explained:
            return explained
    reason = re.sub(r"^\w+ raised while resolving interpolation: ", "", reason).strip('"')
    return InputError(f"{where} cannot be resolved: {reason.rstrip('.')}.")
