"""Runs an exported model.onnx with ONNX Runtime, NumPy and Pillow alone.

    python detect.py model.onnx photo.jpg [THRESHOLD] [MASK_FOLDER]

Prints `label score x1 y1 x2 y2 name` for each detection, and saves its mask as MASK_FOLDER/N.png.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def mask_frame(box: np.ndarray, side: int, rule: str) -> np.ndarray:
    """Return the part of the image that a mask of `side` cells spans."""
    if rule == "exact":
        return box
    # `whole_pixels`: the box grows by one cell, is truncated to whole pixels, and shrinks again.
    centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2 * ((side + 2) / side)
    low, high = np.trunc(centre - half), np.trunc(centre + half) + 1
    border = (high - low) / (side + 2)
    return np.concatenate([low + border, high - border])


def weights(low: float, high: float, size: int, side: int, clamps: bool = False) -> np.ndarray:
    """Return bilinear weights [size, side] for `size` pixels, of cells from `low` to `high`."""
    position = (np.arange(size) + 0.5 - low) / (high - low) * side - 0.5
    position = position.clip(0, side - 1) if clamps else position
    return (1 - np.abs(position[:, None] - np.arange(side))).clip(min=0)


def paste(mask: np.ndarray, frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return `mask` [h, w] as bool [height, width], sampled bilinearly at the pixels' centres."""
    (x1, y1, x2, y2), (rows, columns) = frame, mask.shape
    return weights(y1, y2, height, rows) @ mask @ weights(x1, x2, width, columns).T >= 0.5


def fine_mask(coefficients: np.ndarray, bases: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a fine mask's probabilities in each pixel of `bases`. `box` is in those pixels."""
    (x1, y1, x2, y2), (_, height, width), side = box, bases.shape, coefficients.shape[-1]
    down, across = weights(y1, y2, height, side, True), weights(x1, x2, width, side, True)
    factors = down @ coefficients @ across.T
    logits = factors[0] + (factors[1:] * bases).sum(0)
    rows = np.diff(np.arange(height + 1).clip(y1, y2))  # how much of each pixel is in the box
    columns = np.diff(np.arange(width + 1).clip(x1, x2))
    return rows[:, None] * columns * (1 + np.tanh(logits / 2)) / 2


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("threshold", type=float, nargs="?", default=0.5)
    parser.add_argument("mask_folder", type=Path, nargs="?")
    arguments = parser.parse_args()

    session = onnxruntime.InferenceSession(arguments.model, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    classes = json.loads(metadata["classes"])
    image = np.asarray(ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB"))
    names = [output.name for output in session.get_outputs()]
    found = dict(zip(names, session.run(names, {"image": image}), strict=True))

    for row in range(found["count"]):
        box, score, label = found["boxes"][row], found["scores"][row], found["labels"][row]
        if score <= arguments.threshold:
            break
        print(label, f"{score:.5f}", *(f"{value:.3f}" for value in box), classes[label]["name"])
        if arguments.mask_folder and "masks" in found:
            mask = found["masks"][row]
            frame = mask_frame(box, len(mask), metadata["paste"])
            if "mask_bases" in found:
                bases, scale = found["mask_bases"], np.tile(found["mask_scale"], 2)
                mask = fine_mask(found["mask_coefficients"][row], bases, box / scale)
                frame = np.array([0, 0, bases.shape[2], bases.shape[1]]) * scale
            pasted = paste(mask, frame, *image.shape[:2])
            arguments.mask_folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pasted).save(arguments.mask_folder / f"{row}.png")


if __name__ == "__main__":
    main()
