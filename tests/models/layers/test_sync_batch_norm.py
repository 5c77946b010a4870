import copy
import datetime

import pytest
import torch
from torch import distributed as dist
from torch import multiprocessing, nn

from detkit.models.layers.sync_batch_norm import SyncBatchNorm
from detkit.utils import torch_private
from tests.models.cases import LIVE_NORMS, make_batch, make_model, take_step

LIVE = LIVE_NORMS | {"model.backbone.norm": "batch"}


def test_one_process_trains_as_with_plain_batch_norm():
    plain, synced = make_model(LIVE), make_model(LIVE | {"model.sync_batch_norm": True})
    norms = [module for module in synced.modules() if isinstance(module, nn.BatchNorm2d)]
    assert len(norms) > 10 and all(isinstance(norm, SyncBatchNorm) for norm in norms)
    torch.testing.assert_close(take_step(synced, make_batch()), take_step(plain, make_batch()))
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())


def compare_with_one_batch(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    x, grad_output = torch.randn(2, 7, 4, 3, 3)
    valid = torch.tensor([True, False, True, True, True, False, True])
    x = torch.where(valid[:, None, None, None], 3 * x + 50, float("nan")).requires_grad_()
    for cut in (3, 0):  # then one process has no rows
        whole = nn.BatchNorm2d(4)
        nn.init.uniform_(whole.weight)
        synced = SyncBatchNorm(copy.deepcopy(whole))
        expected = whole(x[valid])
        expected_gradients = torch.autograd.grad(
            expected, [x, *whole.parameters()], grad_output[valid]
        )

        own = slice(cut, None) if rank else slice(cut)
        found = synced(x[own], valid[own])
        gradients = torch.autograd.grad(found, [x, *synced.parameters()], grad_output[own])
        for gradient in gradients:
            dist.all_reduce(gradient)
        before = int(valid[:cut].sum())
        expected = expected[before:] if rank else expected[:before]
        torch.testing.assert_close(
            (found[valid[own]], gradients, synced.state_dict()),
            (expected, expected_gradients, whole.state_dict()),
            atol=1e-4,
            rtol=1e-4,
        )
    dist.destroy_process_group()


def test_two_processes_normalise_as_one_batch(tmp_path):
    multiprocessing.spawn(compare_with_one_batch, (tmp_path / "store",), nprocs=2)


def cuda_kernels_on_the_cpu(monkeypatch):
    """Replace PyTorch's four SyncBN kernels with their formulas."""
    axes = (0, 2, 3)

    def wide(*vectors):
        return [vector[:, None, None] for vector in vectors]

    def stats(x, eps):
        return x.mean(axes), (x.var(axes, correction=0) + eps).rsqrt()

    def elemt(x, weight, bias, mean, invstd, eps):
        weight, bias, mean, invstd = wide(weight, bias, mean, invstd)
        return (x - mean) * invstd * weight + bias

    def backward_reduce(grad, x, mean, invstd, *_):
        total, moment = grad.sum(axes), (grad * (x - wide(mean)[0])).sum(axes)
        return total, moment, moment * invstd, total

    def backward_elemt(grad, x, *vectors):
        (mean, invstd, weight, total, moment), count = wide(*vectors[:-1]), vectors[-1].sum()
        return (grad - total / count - (x - mean) * invstd**2 * moment / count) * invstd * weight

    for kernel in (stats, elemt, backward_reduce, backward_elemt):
        monkeypatch.setattr(torch_private, f"batch_norm_{kernel.__name__}", kernel)


@pytest.mark.parametrize("real_rows", [None, 3, 0])
def test_the_fused_path_exchanges_and_gives_what_the_plain_one_does(monkeypatch, real_rows):
    cuda_kernels_on_the_cpu(monkeypatch)
    torch.manual_seed(0)
    x, grad = torch.randn(2, 4, 8, 3, 5, dtype=torch.float64) + 1
    valid = None if real_rows is None else torch.arange(4) < real_rows

    def run(path):
        norm, sent = SyncBatchNorm(nn.BatchNorm2d(8)).double(), []
        output = getattr(norm, path)(x.requires_grad_(), valid, lambda t: sent.append(t.mul_(2)))
        gradients = torch.autograd.grad(output, [x, norm.weight, norm.bias], grad)
        return [output, norm.running_mean, norm.running_var, *gradients, *sent]

    torch.testing.assert_close(run("fused"), run("plain"))
