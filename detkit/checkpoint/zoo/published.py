"""The published COCO weights that can be loaded by name, with their URLs, hashes and licences."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple


class PublishedWeights(NamedTuple):
    """One entry of the model zoo."""

    name: str
    url: str
    algorithm: str
    digest: str  # a prefix of the hash, which is all that the publishers give
    licence: str
    settings: Mapping[str, Any] = MappingProxyType({})  # overrides of its framework's defaults

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, digest: str) -> bool:
        return digest.startswith(self.digest)


def _torchvision(name: str, model: str, sha256: str) -> PublishedWeights:
    return PublishedWeights(
        f"torchvision/{name}",
        f"https://download.pytorch.org/models/{model}_coco-{sha256}.pth",
        "sha256",
        sha256,
        "BSD-3-Clause for torchvision; its weights may also fall under the terms of COCO and "
        "ImageNet",
        {} if name.endswith("v2") else {"model.backbone.norm_eps": 0.0},
    )


_ZOO_FOLDERS = {
    "faster": "COCO-Detection",
    "mask": "COCO-InstanceSegmentation",
    "keypoint": "COCO-Keypoints",
    "cascade_mask": "Misc",
}


def _detectron2(kind: str, depth: int, schedule: str, number: int, md5: str) -> PublishedWeights:
    return PublishedWeights(
        f"detectron2/{kind}_rcnn_r{depth}_fpn_{schedule}",
        f"https://dl.fbaipublicfiles.com/detectron2/{_ZOO_FOLDERS[kind]}/"
        f"{kind}_rcnn_R_{depth}_FPN_{schedule}/{number}/model_final_{md5}.pkl",
        "md5",
        md5,
        "CC BY-SA 3.0, from detectron2's model zoo",
    )


PUBLISHED = {
    each.name: each
    for each in (
        _torchvision("mask_rcnn_r50_fpn", "maskrcnn_resnet50_fpn", "bf2d0c1e"),
        _torchvision("mask_rcnn_r50_fpn_v2", "maskrcnn_resnet50_fpn_v2", "73cbd019"),
        _torchvision("faster_rcnn_r50_fpn", "fasterrcnn_resnet50_fpn", "258fb6c6"),
        _torchvision("faster_rcnn_r50_fpn_v2", "fasterrcnn_resnet50_fpn_v2", "dd69338a"),
        _torchvision("keypoint_rcnn_r50_fpn", "keypointrcnn_resnet50_fpn", "fc266e95"),
        _detectron2("mask", 50, "1x", 137260431, "a54504"),
        _detectron2("mask", 50, "3x", 137849600, "f10217"),
        _detectron2("mask", 101, "3x", 138205316, "a3ec72"),
        _detectron2("faster", 50, "1x", 137257794, "b275ba"),
        _detectron2("faster", 50, "3x", 137849458, "280758"),
        _detectron2("faster", 101, "3x", 137851257, "f6e8b1"),
        _detectron2("cascade_mask", 50, "1x", 138602847, "e9d89b"),
        _detectron2("keypoint", 50, "1x", 137261548, "04e291"),
        _detectron2("keypoint", 50, "3x", 137849621, "a6e10b"),
    )
}


def file_digest(path: Path, algorithm: str) -> str:
    """Return the file's hash in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(
            file, lambda: hashlib.new(algorithm, usedforsecurity=False)
        ).hexdigest()


def identify(path: Path) -> PublishedWeights | None:
    """Return the published weights whose hash the file has, whatever its name, or None."""
    algorithms = {each.algorithm for each in PUBLISHED.values()}
    digests = {algorithm: file_digest(path, algorithm) for algorithm in algorithms}
    return next(
        (each for each in PUBLISHED.values() if each.matches(digests[each.algorithm])), None
    )
