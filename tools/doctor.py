"""The same program as `detkit doctor`. Run it with --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
