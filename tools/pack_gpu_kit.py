"""Pack what an offline GPU machine needs into `gpu-kit/`, or into the folder given."""

import sys
from pathlib import Path

from gpu_kit import KIT
from gpu_kit.pack import pack

if __name__ == "__main__":
    pack(Path(sys.argv[1]) if sys.argv[1:] else KIT)
