"""Run `detkit add_masks` from a checkout. See --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["add_masks", *sys.argv[1:]]))
