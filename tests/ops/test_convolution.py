"""The CPU's 3x3 and 1x1 convolutions, against PyTorch's."""

import ctypes

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from detkit.ops.convolution import conv2d, use_fast_convolutions
from detkit.ops.cpu import library

PLAIN = ((1, 1), (1, 1), (1, 1), 1)

# Images, inputs, outputs, height and width: few tiles and many, and every kind of ragged edge.
SHAPES = [
    (1, 32, 32, 1, 1),
    (2, 64, 32, 5, 7),
    (3, 32, 160, 14, 14),
    (2, 96, 96, 41, 38),
    (0, 32, 32, 4, 4),
]


@pytest.fixture(params=library.runnable_builds().items(), ids=lambda build: build[0])
def build(request, monkeypatch):
    loaded = ctypes.CDLL(str(request.param[1]))
    monkeypatch.setattr(library, "load", lambda: loaded)


def operands(shape):
    images, inputs, outputs, height, width = shape
    torch.manual_seed(0)
    sizes = [
        (images, inputs, height, width),
        (outputs, inputs, 3, 3),
        (outputs,),
        (images, outputs, height, width),
    ]
    return [torch.randn(size) for size in sizes]


def results(function, x, weight, bias, grad):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    y = function(*leaves, *PLAIN)
    return [y, *torch.autograd.grad(y, leaves, grad)]


@pytest.mark.parametrize("density", [1, 0.01, 0])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_output_and_gradients_agree_with_float64(build, shape, density):
    x, weight, bias, grad = operands(shape)
    grad = grad * (torch.rand_like(grad[:, :1]) < density)
    found = results(conv2d, x, weight, bias, grad)
    assert "Conv3x3" in found[0].grad_fn.name()
    expected = results(F.conv2d, *(tensor.double() for tensor in (x, weight, bias, grad)))
    for ours, exact in zip(found, expected, strict=True):
        largest = exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * largest)


def test_the_number_of_threads_changes_no_bit(build):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            found.append([results(conv2d, *operands(shape))[:3] for shape in SHAPES])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_nan_in_an_otherwise_empty_gradient_is_not_skipped(build):
    x, weight, bias, grad = operands(SHAPES[2])
    grad.zero_()[1, 7, 3, 4] = torch.nan
    assert all(found.isnan().any() for found in results(conv2d, x, weight, bias, grad)[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"groups": 2},
        {"out_channels": 24},
        {"padding_mode": "reflect"},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_other_layers_are_left_to_pytorch(options):
    layer = nn.Conv2d(
        **{"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1, **options}
    )
    x = torch.randn(1, 64, 9, 9, dtype=layer.weight.dtype)
    expected = layer(x)
    use_fast_convolutions(layer)
    assert torch.equal(layer(x), expected)


def test_a_weight_that_does_not_fit_never_reaches_the_kernel():
    with pytest.raises(RuntimeError, match="channels"):
        conv2d(torch.zeros(1, 32, 4, 4), torch.zeros(32, 64, 3, 3), None, *PLAIN)


@pytest.mark.parametrize("images", [0, 2])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (1, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pointwise_gradients_agree_with_pytorchs(images, stride, layout):
    torch.manual_seed(0)
    x = torch.randn(images, 6, 5, 7).contiguous(memory_format=layout)
    leaves = [part.requires_grad_() for part in (x, torch.randn(4, 6, 1, 1), torch.randn(4))]
    found, expected = (run(*leaves, stride, (0, 0), (1, 1), 1) for run in (conv2d, F.conv2d))
    assert "Conv1x1" in found.grad_fn.name()
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, leaves, grad)] for y in (found, expected))
    )
