"""The pool that the CPU kernels' outputs come from."""

import copy
import gc
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detkit.benchmark.timing import resident_bytes
from detkit.ops.cpu import buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory")

MEGABYTE = 1 << 18  # in fp32 values


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pools", weakref.WeakValueDictionary())
    monkeypatch.setattr(buffers, "_SEGMENT_BYTES", 8 << 20)
    return buffers.shared_pool()


def test_memory_is_reused_only_once_its_last_view_has_gone(pool):
    first = buffers.empty([MEGABYTE])
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    assert buffers.empty([MEGABYTE]).data_ptr() != address
    del view
    assert buffers.empty([MEGABYTE]).data_ptr() == address


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_free_neighbours_merge(pool, order):
    parts = {row: buffers.empty([2 * MEGABYTE]) for row in range(3)}
    address = parts[0].data_ptr()
    for row in order:
        del parts[row]
    assert buffers.empty([8 * MEGABYTE]).data_ptr() == address


def test_no_two_tensors_overlap_in_any_thread(pool):
    def churn(seed):
        rng, held = random.Random(seed), []
        for number in range(1000 * seed, 1000 * seed + 60):
            held.append((number, buffers.empty([rng.randint(1, 10) * MEGABYTE + 3]).fill_(number)))
            if len(held) > 3:
                number, tensor = held.pop(rng.randrange(4))
                assert tensor.min() == tensor.max() == number
            if number % 20 == 0:
                pool.release()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(1, 4)))


def test_a_tensor_has_the_layout_that_torch_would_give_it(pool):
    found = buffers.empty((2, 64, 50, 70), channels_last=True)
    assert found.stride() == torch.empty(found.shape, memory_format=torch.channels_last).stride()
    assert found.untyped_storage().nbytes() == 4 * found.numel()


@pytest.mark.parametrize("how", ["release", "no owner"])
def test_the_memory_goes_back_to_the_system(monkeypatch, how):
    monkeypatch.setattr(buffers, "_pools", weakref.WeakValueDictionary())
    pool, kept = buffers.shared_pool(), buffers.empty([MEGABYTE]).fill_(7)
    buffers.empty([600 * MEGABYTE])[: 100 * MEGABYTE].zero_()
    gc.collect()
    before = resident_bytes()
    if how == "release":
        pool.release()
    else:
        del pool
    assert before - resident_bytes() > 90 << 20
    assert (kept == 7).all()


def test_a_copy_of_a_model_shares_the_pool(pool):
    assert copy.deepcopy(pool) is pickle.loads(pickle.dumps(pool)) is pool


def test_running_out_of_addresses_is_a_memory_error(pool):
    with pytest.raises(MemoryError):
        buffers.empty([1 << 50])


def test_ever_larger_tensors_leave_no_memory_behind(pool):
    before = resident_bytes()
    for size in (9, 17, 33, 65):
        buffers.empty([size * MEGABYTE]).fill_(1)
    assert resident_bytes() - before < 80 << 20


def test_a_tensor_is_not_taken_back_while_the_process_exits(pool):
    held = buffers.empty([MEGABYTE])
    own = [f for f in weakref.finalize._registry if f.peek()[1] == pool._returned.append]
    assert len(held) and [finaliser.atexit for finaliser in own] == [False]
