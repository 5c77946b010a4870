"""The GPU check, and the kit that lets it run on a machine without a network; see docs/gpu.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "gpu-kit"

# What the GPU machine must have. The kit brings everything else that detkit depends on.
MACHINE_PYTHON = "3.12"
MACHINE_PACKAGES = ("torch==2.11.0", "torchvision==0.26.0", "timm", "pytest", "tensorboard")

BACKBONE = "resnet18.a1_in1k"
