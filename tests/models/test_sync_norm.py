import copy
import datetime

import torch
from torch import distributed as dist
from torch import multiprocessing, nn

from detkit.models.sync_norm import SyncedBatchNorm
from tests.models.cases import LIVE_NORMS, make_batch, make_model, take_step

LIVE = LIVE_NORMS | {"model.backbone.norm": "batch"}


def test_one_process_trains_as_with_plain_batch_norm():
    plain, synced = make_model(LIVE), make_model(LIVE | {"model.sync_batch_norm": True})
    norms = [module for module in synced.modules() if isinstance(module, nn.BatchNorm2d)]
    assert len(norms) > 10 and all(isinstance(norm, SyncedBatchNorm) for norm in norms)
    torch.testing.assert_close(take_step(synced, make_batch()), take_step(plain, make_batch()))
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())


def compare_with_one_batch(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    x, pull = torch.randn(2, 7, 4, 3, 3)
    valid = torch.tensor([True, False, True, True, True, False, True])
    x = torch.where(valid[:, None, None, None], 3 * x + 50, float("nan")).requires_grad_()
    for cut in (3, 0):  # then one process has no rows
        whole = nn.BatchNorm2d(4)
        nn.init.uniform_(whole.weight)
        synced = SyncedBatchNorm(copy.deepcopy(whole))
        expected = whole(x[valid])
        wanted = torch.autograd.grad(expected, [x, *whole.parameters()], pull[valid])

        own = slice(cut, None) if rank else slice(cut)
        found = synced(x[own], valid[own])
        gradients = torch.autograd.grad(found, [x, *synced.parameters()], pull[own])
        for gradient in gradients:
            dist.all_reduce(gradient)
        before = int(valid[:cut].sum())
        expected = expected[before:] if rank else expected[:before]
        torch.testing.assert_close(
            (found[valid[own]], gradients, synced.state_dict()),
            (expected, wanted, whole.state_dict()),
            atol=1e-4,
            rtol=1e-4,
        )
    dist.destroy_process_group()


def test_two_processes_normalise_as_one_batch(tmp_path):
    multiprocessing.spawn(compare_with_one_batch, (tmp_path / "store",), nprocs=2)
