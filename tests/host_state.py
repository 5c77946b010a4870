"""A snapshot of everything process-wide that a library might change."""

import contextlib
import gc
import locale
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import warnings

import numpy as np
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer
from PIL import Image, ImageFile, PngImagePlugin


def _loggers():
    """The loggers that differ from a new one, as an import may add such."""
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    states = {
        name: (log.level, log.propagate, log.disabled, [*log.handlers], [*log.filters])
        for name, log in loggers.items()
        if isinstance(log, logging.Logger)
    }
    return {name: state for name, state in states.items() if state != (0, True, False, [], [])}


def _attributes(*owners):
    return {
        (owner.__name__, name): id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value)
    }


def snapshot():
    cudnn, singletons = torch.backends.cudnn, Singleton._instances
    return {
        "warnings": ([*warnings.filters], warnings.showwarning),
        "Pillow": (
            Image.MAX_IMAGE_PIXELS,
            ImageFile.LOAD_TRUNCATED_IMAGES,
            PngImagePlugin.MAX_TEXT_CHUNK,
        ),
        "loggers": _loggers(),
        "logging": (logging.root.manager.disable, logging.getLoggerClass(), logging.lastResort),
        "torch RNG": (torch.get_rng_state().numpy().tobytes(), torch.initial_seed()),
        "numpy RNG": repr(np.random.get_state()[1].tolist()) + repr(np.random.get_state()[2:]),
        "random": random.getstate(),
        "numpy": (np.geterr(), np.get_printoptions()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch modes": (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_anomaly_enabled(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.distributed.is_initialized(),
        ),
        "backend flags": (
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
            (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
            torch.backends.mkldnn.enabled,
        ),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "patches of torch": _attributes(
            torch.Tensor, torch.nn.Module, torch.nn.Conv2d, torch.nn.functional, torch.nn.init
        ),
        "environment": dict(os.environ),
        "sys": ([*sys.path], [*sys.argv], sys.excepthook, sys.getrecursionlimit()),
        "streams": (sys.stdout, sys.stderr),
        "working directory": os.getcwd(),  # noqa: PTH109
        # PyTorch's DataLoader installs its own handler of SIGCHLD.
        "signals": {n: signal.getsignal(n) for n in signal.Signals if n.name != "SIGCHLD"},
        "start method": multiprocessing.get_start_method(allow_none=True),
        "garbage collector": (gc.isenabled(), gc.get_threshold()),
        "locale and sockets": (locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()),
        "Hydra": [
            (singletons[kind], repr(vars(singletons[kind])))
            for kind in (GlobalHydra, JobRuntime, VersionBase)
            if kind in singletons
        ],
        "resolvers": dict(BaseContainer._resolvers),
        "matplotlib": "matplotlib.pyplot" in sys.modules,
    }


@contextlib.contextmanager
def unchanged(*excepted):
    """Assert that the block leaves the process as it was, but for the entries `excepted`."""
    before = snapshot()
    yield
    after = snapshot()
    changed = {
        name: _difference(value, after[name])
        for name, value in before.items()
        if name not in excepted and value != after[name]
    }
    assert not changed


def _difference(before, after):
    if isinstance(before, dict):
        return [key for key in {*before, *after} if before.get(key) != after.get(key)]
    return f"{before!r:.300} became {after!r:.300}"
