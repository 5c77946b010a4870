"""The same program as `detkit check_data`. Run it with --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["check_data", *sys.argv[1:]]))
