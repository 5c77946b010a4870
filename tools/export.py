"""Run `detkit export` from a checkout. See --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
