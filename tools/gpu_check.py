"""Check and time detkit on this machine's GPU. It needs no network if `gpu-kit/` is there.

python tools/gpu_check.py [report=runs/gpu] [device=cuda] [kit=gpu-kit] [parts=speed,trainer]
"""

import sys

from gpu_kit.check import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], usage=__doc__))
