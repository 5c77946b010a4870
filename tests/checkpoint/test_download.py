import concurrent.futures
import io

import pytest
import torch
from torchvision.models import detection

from detkit.checkpoint.reading import locate, read_checkpoint
from detkit.checkpoint.zoo import download
from detkit.checkpoint.zoo.published import PUBLISHED
from detkit.errors import InputError
from tests.checkpoint import peers

NAME, CONTENT = "torchvision/mask_rcnn_r50_fpn", bytes(range(256)) * 9000


def cached(tmp_path):
    return [path for path in (tmp_path / "hub").rglob("*.*") if path.suffix != ".lock"]


@pytest.mark.parametrize("name", [NAME, "detectron2/faster_rcnn_r101_fpn_3x"])
def test_a_name_is_downloaded_once_and_its_licence_shown(name, mirror, tmp_path, messages):
    entry = mirror.publish(name, CONTENT)
    path = locate(name)
    assert path.read_bytes() == CONTENT and cached(tmp_path) == [path]
    assert entry.licence in messages()
    assert locate(name) == path and len(mirror.requests) == 1


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("missing", "404"),
        ("truncated", "truncated"),
        ("changed", "sha256 starts with"),
        ("silent", "timed out"),
        ("stalled", "timed out"),
    ],
)
def test_a_failed_download_leaves_nothing(failure, words, mirror, tmp_path, monkeypatch):
    if failure in ("silent", "stalled"):
        monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.5)
    entry, mirror.failure = mirror.publish(NAME, CONTENT), failure
    with pytest.raises(download.DownloadError, match=words) as raised:
        locate(NAME)
    assert entry.url in str(raised.value) and str(tmp_path / "hub") in str(raised.value)
    assert not cached(tmp_path)


def test_a_download_is_tried_again(mirror, messages):
    mirror.publish(NAME, CONTENT)
    mirror.failure = "busy"
    assert locate(NAME).read_bytes() == CONTENT and messages().count("Trying again") == 2


def test_a_damaged_copy_in_the_cache_is_replaced(mirror):
    mirror.publish(NAME, CONTENT)
    locate(NAME).write_bytes(CONTENT[:100])
    assert locate(NAME).read_bytes() == CONTENT


def test_callers_at_the_same_time_share_one_download(mirror):
    mirror.publish(NAME, CONTENT)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(locate, [NAME] * 3))) == 1
    assert len(mirror.requests) == 1


def test_offline_only_the_cache_is_used(mirror, monkeypatch):
    mirror.publish(NAME, CONTENT)
    path = locate(NAME)
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("a request")
    )
    monkeypatch.delenv(download.MIRROR)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert locate(NAME) == path
    with pytest.raises(download.DownloadError, match="HF_HUB_OFFLINE forbids"):
        locate(f"{NAME}_v2")


def test_a_misspelt_name_is_answered_with_the_nearest(mirror):
    with pytest.raises(InputError, match=f"Did you mean the published weights '{NAME}'"):
        locate("torchvision/maskrcnn_r50_fpn")
    assert not mirror.requests


def test_a_published_file_is_known_by_its_hash(state, mirror, tmp_path):
    torch.save(peers.with_classes(state, 90), content := io.BytesIO())
    (copy := tmp_path / "renamed.pth").write_bytes(content.getvalue())
    unknown = read_checkpoint(copy)
    assert unknown.licence is None and unknown.settings["model.backbone.norm_eps"] == 1e-5
    entry = mirror.publish(NAME, content.getvalue())
    known = read_checkpoint(copy)
    assert known.licence == entry.licence and known.settings["model.backbone.norm_eps"] == 0


def test_the_urls_are_torchvisions():
    theirs = {
        "mask_rcnn_r50_fpn": detection.MaskRCNN_ResNet50_FPN_Weights,
        "mask_rcnn_r50_fpn_v2": detection.MaskRCNN_ResNet50_FPN_V2_Weights,
        "faster_rcnn_r50_fpn": detection.FasterRCNN_ResNet50_FPN_Weights,
        "faster_rcnn_r50_fpn_v2": detection.FasterRCNN_ResNet50_FPN_V2_Weights,
        "keypoint_rcnn_r50_fpn": detection.KeypointRCNN_ResNet50_FPN_Weights,
    }
    for name, weights in theirs.items():
        assert PUBLISHED[f"torchvision/{name}"].url == weights.COCO_V1.url
