import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from detkit.config.schema import PreprocessSettings
from detkit.export.bicubic import BicubicByProducts
from detkit.export.resizing import _resized_size, plan_resizing, resize_to_canvas
from detkit.images.resizing import input_size, resize

# Single pixels, slivers, a downscale of 40, and a side that scales to exactly half a pixel.
AWKWARD = [(1, 1), (1, 900), (900, 1), (2, 3), (1200, 1300), (700, 200), (64, 97), (128, 131)]


def cases(rule):
    rng = np.random.default_rng(0)
    for size in AWKWARD:
        yield size, PreprocessSettings(short_side=32, max_long_side=200, resize=rule), rng
    for _ in range(60):
        short = int(rng.integers(8, 150)) if rng.random() < 0.9 else None
        long = int(rng.integers(150, 300)) if rng.random() < 0.7 else None
        settings = PreprocessSettings(short_side=short, max_long_side=long, resize=rule)
        yield rng.integers(10, 300, 2).tolist(), settings, rng


@pytest.mark.parametrize(("rule", "tolerance"), [("antialiased", 0), ("plain", 2e-5)])
def test_the_graph_sees_the_predictors_pixels(rule, tolerance):
    for size, settings, rng in cases(rule):
        pixels = rng.integers(0, 256, (*size, 3), dtype=np.uint8)
        expected, _ = resize(Image.fromarray(pixels), settings)
        plan = plan_resizing(torch.tensor(size), settings, multiple=32)
        canvas = resize_to_canvas(torch.from_numpy(pixels), plan)

        height, width = expected.shape[1:]
        assert plan.size.tolist() == [height, width]
        assert list(canvas.shape) == [3, height + -height % 32, width + -width % 32]
        expected = expected if expected.is_floating_point() else expected / 255
        torch.testing.assert_close(canvas[:, :height, :width], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("rule", ["antialiased", "plain"])
def test_ties_in_the_size_fall_as_they_do_in_float64(rule):
    settings = PreprocessSettings(short_side=800, max_long_side=1333, resize=rule)
    sizes = [(side, side + 7) for side in range(300, 700)]
    sizes += [(side // 2, side) for side in range(600, 1400, 2)]
    sizes += [(64 * k, k * (2 * n + 65)) for k in range(1, 40) for n in range(0, 20, 3)]
    for size in sizes:
        assert tuple(_resized_size(torch.tensor(size), settings)) == input_size(size, settings)


@pytest.mark.parametrize("size", [(5, 9), (37, 37), (50, 20)])
def test_position_embeddings_are_resized_as_in_torch(size):
    x = torch.randn(1, 3, 37, 37, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(x, size=size, mode="bicubic", antialias=True)
    with BicubicByProducts(), FlopCounterMode(display=False) as counter:
        found = torch.nn.functional.interpolate(x, size=size, mode="bicubic", antialias=True)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert counter.get_total_flops() > 0
