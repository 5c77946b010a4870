"""Every private API of PyTorch that detkit calls, so that an upgrade is checked in one place.

The one exception is `nn.Conv2d._conv_forward`, which subclasses override where they are defined.
Compilers are imported inside the functions, because each takes a second to load.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

BatchNormBase = nn.modules.batchnorm._BatchNorm

foreach_add_, foreach_lerp_ = torch._foreach_add_, torch._foreach_lerp_
foreach_copy_ = torch._foreach_copy_
foreach_mul_, foreach_sub = torch._foreach_mul_, torch._foreach_sub

# The CUDA kernels behind `nn.SyncBatchNorm`, which have no underscore but are undocumented.
batch_norm_stats, batch_norm_elemt = torch.batch_norm_stats, torch.batch_norm_elemt
batch_norm_backward_reduce = torch.batch_norm_backward_reduce
batch_norm_backward_elemt = torch.batch_norm_backward_elemt


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's dictionary of buffers, several times faster than attribute access."""
    return module._buffers


def is_watched(module: nn.Module) -> bool:
    """Return whether a hook watches `module`, or its `forward` has been replaced."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return "forward" in vars(module) or any(
        getattr(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in kinds
    )


def has_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` has memory of its own, which a sparse or a batched one has not."""
    return torch._C._has_storage(tensor)


def assume(condition: bool) -> None:
    """Tell a trace that `condition`, on sizes that it cannot know, always holds."""
    torch._check(condition)


def is_intercepted() -> bool:
    """Return whether a dispatch mode or a `torch.func` transform is intercepting operators."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def torchvision_roi_align_backward(*arguments: Any) -> Tensor:
    """Call the backward kernel of torchvision's RoIAlign."""
    return torch.ops.torchvision._roi_align_backward(*arguments)


def step_with_scale(optimizer: Any, scale: Tensor, skip: Tensor) -> None:
    """Step a fused optimiser with its gradients divided by `scale`, unless `skip` is 1.

    This is GradScaler's protocol: unscaling and clipping then cost no pass of their own.
    """
    optimizer.grad_scale, optimizer.found_inf = scale, skip
    optimizer.step()


def mark_length_dynamic(tensor: Tensor) -> None:
    """Let one compiled graph serve any length of `tensor`."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


class CompileError(Exception):
    """The backend of `torch.compile` failed. The message is the backend's own."""


@contextlib.contextmanager
def whole_graph_compilation() -> Iterator[None]:
    """Configure Dynamo for the training step. Raises `CompileError`."""
    # Dynamo's limit counts the graphs of every model in the process. Without optimize_ddp, the
    # graph under DistributedDataParallel is the one that a single process runs.
    with torch._dynamo.config.patch(recompile_limit=64, optimize_ddp=False):
        try:
            yield
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise CompileError(error.inner_exception) from error


def allow_sides_of_one() -> contextlib.AbstractContextManager[Any]:
    """Keep `torch.export` from assuming that every dynamic dimension is at least 2."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def find_cpp_compiler() -> str:
    """Return the C++ compiler that Inductor would use. Raises RuntimeError if there is none."""
    from torch._inductor import cpp_builder

    return cpp_builder.get_cpp_compiler()


def aoti_compile(program: torch.export.ExportedProgram, path: Path, metadata: Any) -> None:
    """Compile `program` into an AOTInductor package at `path`."""
    from torch._inductor import aoti_compile_and_package

    options = {"aot_inductor.metadata": metadata, "force_layout_optimization": True}
    with _convolutions_channels_last():
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def aoti_load(path: Path) -> Any:
    """Load an AOTInductor package as a function."""
    from torch._inductor import aoti_load_package

    return aoti_load_package(str(path))


@contextlib.contextmanager
def _convolutions_channels_last() -> Iterator[None]:
    """Patch Inductor to declare the channels-last layout that its convolutions really produce.

    It gives them channels-last input, but for sizes that are computed in the graph it assumes
    channels-first output, and the package then reads its features scrambled.
    """
    from torch._inductor import ir
    from torch._inductor.kernel import conv

    assumed = conv.conv_layout

    def actual(*arguments: Any, **keywords: Any) -> Any:
        layout = assumed(*arguments, **keywords)
        if len(layout.size) != 4:
            return layout
        _, channels, height, width = layout.size
        strides = [height * width * channels, 1, width * channels, channels]
        return ir.FixedLayout(layout.device, layout.dtype, layout.size, strides)

    with mock.patch.object(conv, "conv_layout", actual):
        yield
