"""Writes the reference of config keys from the schema: `make docs`."""

import sys
from pathlib import Path

from detkit.cli.help import key_reference

if __name__ == "__main__":
    Path(sys.argv[1]).write_text(key_reference(), "utf-8")
