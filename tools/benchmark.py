"""The same program as `detkit benchmark`. Run it with --help."""

import sys

from detkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
