import pytest

from tests.checkpoint import peers
from tests.checkpoint.mirror import serve


@pytest.fixture(scope="session")
def state():
    """The state dict of torchvision's Mask R-CNN v1 on a ResNet-18, with 3 classes."""
    return peers.small_torchvision_model().state_dict()


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Send every download to a local server, and into an empty cache."""
    with serve(monkeypatch, tmp_path / "hub") as server:
        yield server
