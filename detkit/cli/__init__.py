"""`detkit COMMAND key=value ...`, which `tools/COMMAND.py` also runs."""

import sys
import time
from collections.abc import Sequence

import detkit
from detkit.errors import InputError, suggest


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 for success, and 2 for a mistake that the user can mend."""
    started = time.monotonic()
    from detkit.cli.commands import COMMANDS
    from detkit.cli.help import command_help, overview

    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("--version", "-h", "--help"):
        print(detkit.__version__ if name == "--version" else overview())
        return 0
    if name in COMMANDS and {"-h", "--help"} & set(rest):
        print(command_help(name))
        return 0

    from detkit.commands.sections import SECTIONS
    from detkit.config.arguments import SOURCE, parse_arguments
    from detkit.config.compose import Config
    from detkit.utils.console import log, start_logging

    start_logging()
    try:
        if name not in COMMANDS:
            raise InputError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")
        config = Config(None, parse_arguments(rest), SOURCE)
        config.restrict(name, SECTIONS[name])
        config.settings()  # a mistake is reported before the seconds that torch takes to load
        COMMANDS[name].run(config, started)
    except InputError as error:
        log.error("%s", error)
        return 2
    except KeyboardInterrupt as stop:
        log.warning("Stopped. %s", stop)
        return 128 + getattr(stop, "number", 2)
    return 0
