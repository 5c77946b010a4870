"""Run `detkit convert` from a checkout. See --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
