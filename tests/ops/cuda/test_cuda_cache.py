"""The disk cache of compiled kernels and verdicts."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from detkit.ops.cuda import cache


def test_cuda_cache_is_filled_once_by_ranks_that_start_together():
    start, made = threading.Barrier(6), []

    def make():
        made.append(True)
        time.sleep(0.2)
        return b"code\n\0"

    def rank(_):
        start.wait()
        # A file lock belongs to the open file, so threads contend for it as processes do.
        return cache.get_or_create(cache.entry("image", "key"), make)

    with ThreadPoolExecutor(6) as ranks:
        assert list(ranks.map(rank, range(6))) == [b"code\n\0"] * 6
    assert len(made) == 1


@pytest.mark.parametrize("kept", [0, 30, -1])
def test_cuda_cache_replaces_an_entry_that_was_truncated(kept):
    path = cache.entry("image", "key")
    cache.get_or_create(path, lambda: b"first")
    path.write_bytes(path.read_bytes()[:kept])
    assert cache.get_or_create(path, lambda: b"second") == b"second"
    assert cache.get_or_create(path, lambda: b"third") == b"second"


def test_cuda_cache_may_be_unwritable(cache_folder):
    cache_folder.parent.write_text("a file where the folder should be")
    assert cache.get_or_create(cache.entry("image", "key"), lambda: b"code") == b"code"


def test_cuda_cache_may_have_no_locks(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    for content in (b"first", b"second"):
        assert cache.get_or_create(cache.entry("image", "key"), lambda c=content: c) == b"first"
