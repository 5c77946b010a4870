"""`detkit COMMAND key=value ...`, which `tools/COMMAND.py` also runs."""

import sys
import time
from collections.abc import Sequence

import detkit
from detkit.errors import InputError, first_line, is_out_of_memory, suggest

_MULTIRUN = ("-m", "--multirun")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 for success, 2 for a user's mistake."""
    started = time.monotonic()
    from detkit.cli.commands import COMMANDS
    from detkit.cli.help import command_help, overview

    words = sys.argv[1:] if arguments is None else arguments
    is_sweep = any(word in _MULTIRUN for word in words)
    name, *rest = [word for word in words if word not in _MULTIRUN] or ["--help"]
    if name in ("--version", "-h", "--help"):
        print(detkit.__version__ if name == "--version" else overview())
        return 0
    if name in COMMANDS and {"-h", "--help"} & set(rest):
        print(command_help(name))
        return 0

    from detkit.commands.sections import SECTIONS
    from detkit.config.arguments import SOURCE, parse_arguments
    from detkit.config.compose import Config
    from detkit.config.sweep import plan_sweep, refuse_sweep_folder
    from detkit.utils.console import log, start_logging
    from detkit.utils.signals import raise_on_stop_signals

    start_logging()
    try:
        if name not in COMMANDS:
            raise InputError(f"There is no command '{name}'. {suggest(name, COMMANDS)}")
        command = COMMANDS[name]
        # Either way, a mistake is reported before the seconds that torch takes to load.
        if not is_sweep:
            config = Config(None, parse_arguments(rest), SOURCE)
            config.restrict(name, SECTIONS[name])
            refuse_sweep_folder(config.settings())
            with raise_on_stop_signals():
                command.run(config, started)
        elif command.sweep:
            with raise_on_stop_signals():
                command.sweep(plan_sweep(name, SECTIONS[name], rest))
        else:
            able = " and ".join(other for other in COMMANDS if COMMANDS[other].sweep)
            raise InputError(f"{name} cannot run a sweep. -m works with {able}.")
    except InputError as error:
        log.error("%s", error)
        return 2
    except (OSError, RuntimeError, MemoryError) as error:
        if not (message := _explain(error)):
            raise
        log.error("%s", message)
        return 2
    except KeyboardInterrupt as stop:
        log.warning("Stopped. %s", stop)
        return 128 + getattr(stop, "number", 2)
    return 0


def _explain(error: Exception) -> str | None:
    """Return a message for an error that is the system's refusal, and no fault of detkit."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if is_out_of_memory(error):
        return (
            f"Out of memory: {first_line(error)}\nTo use less, lower preprocess.short_side, "
            "predict.tile_size, export.input_size or model.detections.limit."
        )
    return None
