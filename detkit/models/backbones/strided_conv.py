"""Works around a crash in PyTorch 2.14 on the CPU.

The backward pass of a strided 1x1 convolution corrupts memory if it is channels-last and has fewer
input channels than a SIMD vector holds. FastViT, MobileOne and RepVGG start with one.
"""

from torch import Tensor, nn

_VECTOR_WIDTH = 16


class _SubsamplingConv(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.conv2d(input[:, :, :: self.stride[0], :: self.stride[1]], weight, bias)


def patch_strided_convolutions(network: nn.Module) -> None:
    """Make each affected convolution subsample its input first.

    The layer's class is changed in place, which keeps its weights and its name.
    """
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1)
            and layer.stride != (1, 1)
            and layer.in_channels < _VECTOR_WIDTH
        ):
            layer.__class__ = _SubsamplingConv
