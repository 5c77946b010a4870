"""Write the generated pages, `docs/keys.md` and `docs/api.md`. `make docs` runs this.

The API reference is parsed from the source, not imported, so it is the same for every version of
Python and PyTorch. A constructor that users never call is left out if its docstring starts with
"Internal".
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import griffe

from detkit.cli.help import key_reference

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_MODULES = ("detkit", "detkit.ops")

_LINE_LENGTH = 100
_UNLISTED_METHODS = ("__init__", "extra_repr")  # shown with the class; called by nn.Module only
_INTRODUCTION = """\
# Python API

Every name in `detkit.__all__` and `detkit.ops.__all__`. `make docs` writes this page from their
signatures and docstrings. Tensor shapes are in square brackets."""

Definition = griffe.Class | griffe.Function | griffe.Attribute


def load_package(name: str = "detkit", root: Path = ROOT) -> griffe.Module:
    """Parse the package `name` in the folder `root`, without importing it."""
    options: griffe.GoogleOptions = {
        "returns_multiple_items": False,
        "warn_missing_types": False,
        "warn_unknown_params": False,  # `missing_docs` reports these
    }
    package = griffe.load(
        name,
        search_paths=[root],
        allow_inspection=False,
        docstring_parser="google",
        docstring_options=options,
    )
    assert isinstance(package, griffe.Module)
    return package


def public_names(module: griffe.Module) -> dict[str, Definition]:
    """Return the definitions in the module's `__all__` by dotted name, functions first."""
    members = (module[str(name)] for name in module.exports or ())
    found = {f"{module.path}.{m.name}": m.final_target if m.is_alias else m for m in members}
    return dict(sorted(found.items(), key=lambda item: (not item[1].is_function, item[0])))


def _methods(cls: griffe.Class) -> list[griffe.Function]:
    """Return the class's own public methods, and the special ones that have a docstring."""
    return [
        method
        for name, method in cls.members.items()  # not `functions`, which has the inherited ones too
        if isinstance(method, griffe.Function)
        and name not in _UNLISTED_METHODS
        and (name[0] != "_" or name == "__call__" or (method.is_special and method.docstring))
    ]


def _own_attributes(cls: griffe.Class) -> dict[str, griffe.Attribute]:
    """Return the public attributes and properties that the class itself defines."""
    public = {name: member for name, member in cls.members.items() if name[0] != "_"}
    return {name: member for name, member in public.items() if isinstance(member, griffe.Attribute)}


def _fields(cls: griffe.Class) -> list[griffe.Attribute]:
    """Return the fields of a dataclass, a named tuple or a subclass of one."""
    if "dataclass" not in cls.labels and "NamedTuple" not in map(str, cls.bases):
        return [field for base in cls.resolved_bases for field in _fields(cast(griffe.Class, base))]
    return [a for a in _own_attributes(cls).values() if a.annotation and "property" not in a.labels]


def _constructor(cls: griffe.Class) -> griffe.Function | None:
    """Return the class's `__init__`, unless it is internal or its fields stand for it."""
    method = cls.members.get("__init__")
    if not isinstance(method, griffe.Function) or _fields(cls):
        return None
    return None if method.docstring and method.docstring.value.startswith("Internal") else method


def _parameters(function: griffe.Function | None) -> list[griffe.Parameter]:
    return [p for p in function.parameters if p.name not in ("self", "cls")] if function else []


def _sections(definition: Definition) -> list[griffe.DocstringSection]:
    """Return the parsed docstring. A class's includes that of its `__init__`."""
    constructor = _constructor(definition) if isinstance(definition, griffe.Class) else None
    docstrings = [owner.docstring for owner in (definition, constructor) if owner]
    return [section for docstring in docstrings if docstring for section in docstring.parsed]


def _entries(definition: Definition, kind: str) -> dict[str, str]:
    """Return the descriptions in a docstring's `parameters` or `attributes` section, by name."""
    sections = (section for section in _sections(definition) if section.kind.value == kind)
    return {item.name.lstrip("*"): item.description for s in sections for item in s.value}


def _attributes(cls: griffe.Class) -> dict[str, str]:
    """Return the descriptions of attributes and properties, wherever they are written."""
    own = {name: a.docstring.value for name, a in _own_attributes(cls).items() if a.docstring}
    return _entries(cls, "attributes") | own


def missing_docs(name: str, definition: Definition) -> Iterator[str]:
    """Yield a line for each docstring, argument, attribute or result that is absent or stale."""
    if not definition.docstring:
        yield f"{name} has no docstring"
    arguments = _entries(definition, "parameters")
    if isinstance(definition, griffe.Class):
        attributes = _attributes(definition)
        fields = [field.name for field in _fields(definition)]
        properties = [n for n, a in _own_attributes(definition).items() if "property" in a.labels]
        parameters = [p.name for p in _parameters(_constructor(definition))]
        absent = [n for n in parameters + fields + properties if n not in arguments | attributes]
        stale = [n for n in arguments if n not in parameters + fields]
        stale += [n for n in attributes if n not in definition.all_members]
        for method in _methods(definition):
            yield from missing_docs(f"{name}.{method.name}", method)
    elif isinstance(definition, griffe.Function):
        parameters = [p.name for p in _parameters(definition)]
        absent = [n for n in parameters if n not in arguments]
        stale = [n for n in arguments if n not in parameters]
        kinds = {section.kind.value for section in _sections(definition)}
        if str(definition.returns) != "None" and not kinds & {"returns", "yields"}:
            yield f"{name} has no Returns or Yields section"
    else:
        return
    yield from (f"{name} does not document `{n}`" for n in absent)
    yield from (f"{name} documents `{n}`, which it does not have" for n in stale)


def _declaration(name: str, annotation: object, default: object) -> str:
    text = f"{name}: {annotation}" if annotation else name
    return text if default is None else f"{text} = {default}"


def _signature(start: str, function: griffe.Function, end: str) -> str:
    """Return `start(parameters)end`, with one parameter a line if it is too long."""
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    parts: list[str] = []
    for p in _parameters(function):
        if p.kind is griffe.ParameterKind.keyword_only and not any(x[0] == "*" for x in parts):
            parts.append("*")
        prefix = stars.get(p.kind, "") if p.kind else ""
        parts.append(_declaration(prefix + p.name, p.annotation, None if prefix else p.default))
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){end}"])


def _code(definition: Definition) -> str:
    """Return the definition's signatures, or its fields, as Python."""
    if isinstance(definition, griffe.Attribute):
        code = _declaration(definition.name, definition.annotation, definition.value)
        return re.sub(r"(?:dataclasses\.)?field\(default_factory=(\w+)\)", r"\1()", code)
    if isinstance(definition, griffe.Function):
        forms = definition.overloads or [definition]
        return "\n".join(_signature(form.name, form, f" -> {form.returns}") for form in forms)
    if constructor := _constructor(definition):
        return _signature(f"class {definition.name}", constructor, "")
    # detkit's own base classes are not public, so name the outside ones that they derive from.
    own = [definition, *definition.mro()]
    names = [str(base) for cls in own for base in cls.bases]
    outside = [name for name in names if name not in {cls.name for cls in own}]
    bases = f"({', '.join(outside)})" if outside else ""
    fields = [f"\n    {_code(field)}" for field in _fields(definition)]
    return f"class {definition.name}{bases}{':' if fields else ''}{''.join(fields)}"


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"


def _bullets(title: str, items: list[tuple[object, str]]) -> str:
    lines = (f"- `{name}`: {textwrap.indent(text, '  ').strip()}" for name, text in items)
    return "\n".join([f"**{title}**", "", *lines])


def _markdown(section: griffe.DocstringSection) -> str:
    """Return a docstring section as Markdown. Raises ValueError for a kind that has no layout."""
    kind, value = section.kind.value, section.value
    if kind == "text":
        return value
    if kind == "parameters":
        return _bullets("Arguments", [(item.name, item.description) for item in value])
    if kind == "raises":
        return _bullets("Raises", [(item.annotation, item.description) for item in value])
    if kind in ("returns", "yields"):
        # The parser takes a first word with a colon after it for the result's name.
        texts = (": ".join(filter(None, (item.name, item.description))) for item in value)
        return f"**{kind.capitalize()}:** {' '.join(texts)}"
    if kind == "examples":
        parts = (text if part.value == "text" else _fenced(text) for part, text in value)
        return "\n\n".join(["**Examples**", *parts])
    if kind == "admonition":
        is_code = value.kind == "example" and "```" not in value.contents
        return f"**{section.title}**\n\n{_fenced(value.contents) if is_code else value.contents}"
    raise ValueError(f"docs/api.md has no layout for a docstring's {kind} section")


def _describe(name: str, definition: Definition, level: int) -> Iterator[str]:
    """Yield the Markdown blocks for one definition and, for a class, its methods."""
    yield f"{'#' * level} `{name}`"
    yield _fenced(_code(definition))
    yield from (_markdown(s) for s in _sections(definition) if s.kind.value != "attributes")
    if isinstance(definition, griffe.Class):
        if attributes := _attributes(definition):
            yield _bullets("Attributes", list(attributes.items()))
        for method in _methods(definition):
            yield from _describe(f"{definition.name}.{method.name}", method, level + 1)


def _summary_row(name: str, definition: Definition) -> str:
    text = definition.docstring.value if definition.docstring else ""
    summary = " ".join(text.partition("\n\n")[0].split()).replace("|", "\\|")
    return f"| [`{name}`](#{name.replace('.', '').lower()}) | {summary} |"


def api_reference(modules: list[griffe.Module]) -> str:
    """Return the text of `docs/api.md`: a table of the modules' public names, then each in full."""
    rows = [_summary_row(*item) for module in modules for item in public_names(module).items()]
    blocks = [_INTRODUCTION, "\n".join(["| Name | Summary |", "|---|---|", *rows])]
    for module in modules:
        blocks.append(f"## `{module.path}`")
        for name, definition in public_names(module).items():
            blocks += _describe(name, definition, level=3)
    return "\n\n".join(blocks) + "\n"


def public_modules() -> list[griffe.Module]:
    """Parse detkit and return the modules whose `__all__` is its public API."""
    collection = load_package().modules_collection
    return [collection[name] for name in PUBLIC_MODULES]


if __name__ == "__main__":
    for page, text in (("keys.md", key_reference()), ("api.md", api_reference(public_modules()))):
        (ROOT / "docs" / page).write_text(text, "utf-8", newline="\n")
