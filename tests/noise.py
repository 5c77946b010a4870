"""Pixels of noise that differ from file to file, and not from run to run."""

import re

import numpy as np

# Its name changes with the run, the worker and the order of the tests.
_TEMPORARY_FOLDER = re.compile(r".*/pytest-\d+/(popen-gw\d+/)?[^/]+/")


def noise(path, size=(40, 60)):
    name = _TEMPORARY_FOLDER.sub("", str(path))
    return np.random.default_rng(list(name.encode())).integers(256, size=size, dtype=np.uint8)
