import importlib.util

import pytest

# The package is installed on Linux only.
_HAS_BINDINGS = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
collect_ignore_glob = [] if _HAS_BINDINGS else ["test_*.py"]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "detkit" / "cuda"
