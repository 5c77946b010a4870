"""Generates `--help` and the key reference from the schema."""

import collections
import textwrap

from detkit.cli.commands import COMMANDS
from detkit.commands.sections import SECTIONS
from detkit.config import presets, schema
from detkit.config.schema import Trait


def overview() -> str:
    """Return the text of `detkit --help`."""
    lines = [f"  {name:12}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: detkit COMMAND key=value ...", "", *lines, "", "Each takes --help."])


def command_help(name: str) -> str:
    """Return the text of `detkit NAME --help`: examples, presets and the command's keys."""
    command = COMMANDS[name]
    option = " [-m]" if command.sweep else ""
    lines = [f"usage: detkit {name}{option} key=value ...", "", command.summary, "", "Examples:"]
    lines += [f"  detkit {name} {example}".rstrip() for example in command.examples]
    if command.sweep:
        lines += ["", "-m, --multirun: run each combination of values such as a,b or range(0,3)."]
    sections = SECTIONS[name]
    if "checkpoint" in sections:  # a checkpoint brings its own model
        sections = (
            *(s for s in sections if s not in ("model", "preprocess")),
            *schema.keys_with(Trait.ADJUSTABLE),
        )
    elif "model" in sections:
        lines += ["", f"config= takes a YAML file or a preset (by default {presets.DEFAULT}):"]
        lines += [f"  {preset:32}{presets.describe(preset)}" for preset in presets.names()]
        lines += ["", "Groups swap one part of a preset:"]
        lines += [f"  {group}={'|'.join(presets.names(group))}" for group in presets.groups()]
    if sections:
        lines += ["", "Keys, with the values they have where no preset or checkpoint sets one:"]
    for key, known in schema.select(schema.keys(), sections).items():
        lines.append(f"  {key}={schema.show(known.default)}")
        lines += textwrap.wrap(
            known.description, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)


def key_reference() -> str:
    """Return the page `docs/keys.md`."""
    lines = [
        "# Config keys",
        "",
        "`make docs` writes this page from `detkit/config/schema/`. A default holds where no",
        "preset or checkpoint sets the key; [configuration.md](configuration.md) explains `auto`.",
    ]
    by_section = collections.defaultdict(list)
    for key, known in schema.keys().items():
        meaning = " ".join(known.description.split()).replace("|", "\\|")
        row = f"| `{key}` | `{schema.show(known.default)}` | {meaning} |"
        by_section[key.partition(".")[0] if "." in key else "General"].append(row)
    for section, rows in by_section.items():
        lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"
