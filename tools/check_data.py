"""Run `detkit check_data` from a checkout. See --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["check_data", *sys.argv[1:]]))
