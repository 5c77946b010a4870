"""Run `detkit audit` from a checkout. See --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["audit", *sys.argv[1:]]))
