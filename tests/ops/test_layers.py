"""The CPU's 3x3 and 1x1 convolutions and linear layers, against PyTorch's."""

import copy
import ctypes
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from detkit.ops import layers
from detkit.ops.cpu import library, strips
from detkit.ops.layers import conv2d, linear, use_fast_kernels
from tests.ops import sanitizers

PLAIN = ((1, 1), (1, 1), (1, 1), 1)

# Images, inputs, outputs, height and width: few tiles and many, and every kind of ragged edge.
SHAPES = [
    (1, 32, 32, 1, 1),
    (2, 64, 32, 5, 7),
    (3, 32, 160, 14, 14),
    (2, 96, 96, 41, 38),
    (0, 32, 32, 4, 4),
]

# Rows, inputs and outputs: ragged tiles, and several blocks, runs and packings of the weight.
PRODUCTS = [(1, 1, 1), (24, 64, 32), (13, 257, 45), (301, 7, 290), (30, 1100, 1030), (1100, 990, 5)]


SANITIZED = os.environ.get(sanitizers.CPU_BUILD)
BUILDS = {"sanitized": SANITIZED} if SANITIZED else library.runnable_builds()


@pytest.fixture(params=BUILDS.items(), ids=lambda build: build[0])
def build(request, monkeypatch):
    loaded = ctypes.CDLL(str(request.param[1]))
    monkeypatch.setattr(library, "load", lambda: loaded)
    monkeypatch.setattr(layers, "_MIN_PRODUCTS", 1)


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


def assert_near(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        largest = exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * largest)


def with_gradients(function, operands, dtype=torch.float32):
    leaves = [own.to(dtype, copy=True).requires_grad_() for own in operands]
    y = function(*leaves)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return [y, *torch.autograd.grad(y, leaves, grad.to(dtype))]


def product(rows, inputs, outputs):
    torch.manual_seed(0)
    return torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)


@pytest.mark.parametrize("density", [1, 0.01, 0])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_output_and_gradients_agree_with_float64(build, shape, density):
    x, weight, bias, grad = operands(shape)
    grad = grad * (torch.rand_like(grad[:, :1]) < density)
    found = results(conv2d, x, weight, bias, grad)
    assert "Conv3x3" in found[0].grad_fn.name()
    expected = results(F.conv2d, *(tensor.double() for tensor in (x, weight, bias, grad)))
    assert_near(found, expected)


def test_the_number_of_threads_changes_no_bit(build):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            found.append([results(conv2d, *operands(shape))[:3] for shape in SHAPES])
            found[-1] += [with_gradients(linear, product(*sides))[:3] for sides in PRODUCTS]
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
    use_fast_kernels(layer)
    assert torch.equal(layer(x), expected)


def test_a_weight_that_does_not_fit_never_reaches_the_kernel():
    with pytest.raises(RuntimeError, match="channels"):
        conv2d(torch.zeros(1, 32, 4, 4), torch.zeros(32, 64, 3, 3), None, *PLAIN)


@pytest.mark.parametrize("sides", PRODUCTS, ids=str)
def test_a_linear_layer_agrees_with_float64(build, sides):
    found = with_gradients(linear, product(*sides))
    assert "Pointwise" in found[0].grad_fn.name()
    assert_near(found, with_gradients(F.linear, product(*sides), torch.float64))


def test_a_linear_layer_takes_operands_of_any_layout(build):
    x, weight, bias = product(60, 40, 50)

    def run(function):
        return lambda x, weight: function(x.view(6, 10, 40)[::2].transpose(0, 1), weight.T, None)

    operands = x, weight.T.contiguous()
    assert_near(
        *(
            with_gradients(run(f), operands, t)
            for f, t in [(linear, torch.float32), (F.linear, torch.float64)]
        )
    )
    assert_near(
        [linear(x, weight[::2], bias[::2], relu=True)],
        [(x.double() @ weight.T.double() + bias)[:, ::2].relu()],
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("side", "stride", "kernel"),
    [
        (3, (1, 1), "Conv3x3"),
        (1, (1, 1), "Pointwise"),
        (1, (2, 3), "Pointwise"),
        (3, (2, 2), "Relu"),
    ],
)
def test_the_residual_and_relu_agree_with_float64(build, side, stride, kernel, layout):
    x, weight, bias, _ = operands((2, 288, 64, 9, 7))
    weight, geometry = weight[:, :, :side, :side], (stride, (side // 2,) * 2, (1, 1), 1)
    residual = 20 * torch.randn_like(F.conv2d(x, weight, bias, *geometry), memory_format=layout)
    parts = x.contiguous(memory_format=layout), weight, bias, residual
    found = with_gradients(lambda *o: conv2d(*o[:3], *geometry, residual=o[3], relu=True), parts)
    assert kernel in found[0].grad_fn.name()

    def exact(x, weight, bias, residual):
        return (F.conv2d(x, weight, bias, *geometry) + residual).relu()

    assert_near(found, with_gradients(exact, parts, torch.float64))


@pytest.mark.parametrize("side", [1, 3])
def test_relu_keeps_a_nan(build, side):
    x, weight, bias, _ = operands((1, 32, 32, 5, 5))
    x[0, 3, ::4, ::4] = torch.nan  # in a whole tile, and in a ragged one
    geometry = (1, 1), (side // 2,) * 2, (1, 1), 1
    found = conv2d(x, weight[:, :, :side, :side], bias, *geometry, relu=True)
    assert found[0, :, ::4, ::4].isnan().all()


def test_a_residual_of_another_shape_never_reaches_the_kernel():
    x, weight, bias, _ = operands(SHAPES[1])
    with pytest.raises(RuntimeError, match="size"):
        conv2d(x, weight, bias, *PLAIN, residual=torch.zeros(2, 32, 5, 6))


def test_empty_operands_are_left_to_pytorch(build):
    assert linear(*product(0, 4, 5)).shape == (0, 5)
    weight, geometry = torch.ones(4, 6, 1, 1), ((2, 2), (0, 0), (1, 1), 1)
    assert conv2d(torch.ones(0, 6, 5, 7), weight, None, *geometry).shape == (0, 4, 3, 4)


def test_a_batch_of_products_agrees_with_float64(build):
    left, right = torch.randn(3, 50, 20).mT, torch.randn(3, 50, 37)
    assert_near([layers.batched_matmul(left, right)], [left.double() @ right.double()])
    with pytest.raises(RuntimeError, match="size"):
        layers.batched_matmul(left, right[:, 1:])


@pytest.fixture
def thin_strips(monkeypatch):
    monkeypatch.setattr(strips, "_STRIP_VALUES", 1)
    monkeypatch.setattr(strips, "_MIN_ROWS", 3)


@pytest.mark.parametrize("height", [20, 21, 22, 23])
@pytest.mark.parametrize(("window", "stride"), [(7, 2), (3, 2), (5, 1), (3, 3)])
def test_a_convolution_in_strips_is_the_whole_one(thin_strips, window, stride, height):
    x = torch.randn(2, 3, height, 9).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(8, 3, window, window), torch.randn(8)
    geometry = (stride, stride), (window // 2, window // 2), (1, 1), 1
    expected = F.conv2d(x.double(), weight.double(), bias.double(), *geometry)
    with mock.patch.object(F, "conv2d", wraps=F.conv2d) as convolve:
        assert_near([conv2d(x, weight, bias, *geometry, relu=True)], [expected.relu()])
        assert convolve.call_count >= 6
        convolve.reset_mock()
        conv2d(x, weight.requires_grad_(), bias, *geometry)
        assert convolve.call_count == 1


@pytest.mark.parametrize("height", [20, 21, 22, 23])
@pytest.mark.parametrize("options", [{}, {"ceil_mode": True}, {"padding": 0}], ids=str)
def test_a_max_pool_in_strips_is_the_whole_one(thin_strips, height, options):
    layer = nn.MaxPool2d(**{"kernel_size": 3, "stride": 2, "padding": 1, **options})
    x = torch.randn(2, 4, height, 9).contiguous(memory_format=torch.channels_last)
    expected = layer(x)
    use_fast_kernels(layer)
    with mock.patch.object(F, "max_pool2d", wraps=F.max_pool2d) as pool:
        assert torch.equal(layer(x), expected)
    assert (pool.call_count > 1) == (not options)


def fast_and_plain(side):
    """A layer on the kernels and one on PyTorch's with the same weights, and an input."""
    torch.manual_seed(0)
    plain = nn.Conv2d(32, 64, side, padding=side // 2) if side else nn.Linear(6, 9)
    use_fast_kernels(fast := copy.deepcopy(plain))
    return fast, plain, torch.randn(2, 32, 5, 6, requires_grad=True)


def penalty_gradient(layer, x):
    (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])


def batched_gradient(layer, x):
    y = layer(x)
    grads = torch.linspace(-1, 1, 3 * y.numel()).reshape(3, *y.shape)
    return torch.autograd.grad(y, [x, *layer.parameters()], grads, is_grads_batched=True)


def gradient_without_memory(layer, x):
    return [own + 1 for own in torch.autograd.grad(layer(x).sgn().sum(), [x, layer.weight])]


def gradient_after_a_change_in_place(layer, x):
    y = layer.requires_grad_(False)(z := x + 1)
    z.mul_(2)
    return torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("side", [None, 1, 3])
@pytest.mark.parametrize("use", [penalty_gradient, batched_gradient, gradient_without_memory])
def test_unusual_gradients_are_pytorchs(build, side, use):
    fast, plain, x = fast_and_plain(side)
    assert fast(x).grad_fn.name() in ("PointwiseBackward", "Conv3x3Backward")
    assert_near(use(fast, x), [own.double() for own in use(plain, x)])


def test_a_second_derivative_passes_through_the_relu(build):
    fast, plain, x = fast_and_plain(None)
    fast.forward = lambda x: linear(x, fast.weight, fast.bias, relu=True)
    expected = penalty_gradient(nn.Sequential(plain, nn.ReLU()), x)
    assert_near(penalty_gradient(fast, x), [own.double() for own in expected])


def test_a_frozen_layer_does_not_keep_its_input(build):
    fast, plain, x = fast_and_plain(None)
    (expected,) = gradient_after_a_change_in_place(plain, x)
    assert_near(gradient_after_a_change_in_place(fast, x), [expected.double()])


@pytest.mark.filterwarnings("ignore")
def test_other_tools_of_pytorch_take_the_layers(build):
    fast, plain, x = fast_and_plain(None)
    for converted in (torch.jit.script(fast), torch.fx.symbolic_trace(fast)):
        assert torch.equal(converted(x), plain(x))
    rows = x.detach()[0, 0]
    assert torch.allclose(fast(torch.nested.nested_tensor([rows]))[0], plain(rows), atol=1e-6)
    sparse = plain.weight.detach().to_sparse_csr()
    assert torch.allclose(linear(rows, sparse, plain.bias), plain(rows), atol=1e-6)
    fast, plain, x = fast_and_plain(1)
    fast.stride = plain.stride = 2
    assert torch.equal(fast(x), plain(x))
