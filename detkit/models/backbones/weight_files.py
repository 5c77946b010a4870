"""Loads a backbone's weights from a local file."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from detkit.errors import InputError, abridge
from detkit.utils.files import user_path
from detkit.utils.integrity import non_finite, verify_checksums
from detkit.utils.timm_sources import fetch, is_source

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")

# Maps the DINOv2 and ViT key names of Hugging Face's transformers to timm's.
_TRANSFORMERS_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}


def locate_weights(source: str) -> Path:
    """Return the file that `source`, a path or a `hf-hub:` or `local-dir:` name, stands for."""
    return fetch(source, _FILE_NAMES) if is_source(source) else user_path(source)


def load_backbone_weights(
    network: nn.Module, name: str, source: str, section: str = "model.backbone"
) -> None:
    """Load a state dict with timm's or transformers' key names into `network`.

    `source` is a file, or a `hf-hub:` or `local-dir:` name. `name` is the network's name, for
    messages. Any missing or mismatched key is an `InputError`.
    """
    where, path = f"{section}.pretrained={source}", locate_weights(source)
    if not path.is_file():
        raise InputError(f"{where}: there is no such file.")
    try:
        with path.open("rb") as file:
            verify_checksums(file)
        loaded = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise InputError(f"{where} is damaged, or holds more than weights.") from error
    if any(key.endswith(".attention.attention.query.weight") for key in loaded):
        loaded = _from_transformers(loaded)
    # timm's feature extractors flatten `stages.0` to `stages_0`, or wrap the whole model.
    loaded = {key.replace(".", "_"): value for key, value in loaded.items()}
    for wrapped in ("model", "body"):
        is_wrapper = all(key.startswith(f"{wrapped}.") for key in network.state_dict())
        if is_wrapper and not any(key.startswith(f"{wrapped}_") for key in loaded):
            network = network.get_submodule(wrapped)

    state, mismatched = network.state_dict(), []
    for key, expected in state.items():
        value = loaded.pop(key.replace(".", "_"), None)
        if isinstance(value, Tensor) and value.shape == expected.shape:
            state[key] = value
        elif not key.endswith("num_batches_tracked"):
            mismatched.append(key)
    # Further blocks of a stage mean a deeper network; the classifier is expected to be left over.
    stages = tuple(
        f"{stage}_"
        for stage, part in network.named_children()
        if part.state_dict() and stage != "head"
    )
    mismatched += [
        key
        for key in loaded
        # Older files hold tables that timm now computes.
        if key.startswith(stages) and not key.endswith(("attn_mask", "position_index"))
    ]
    if mismatched:
        raise InputError(f"{where} does not hold a {name}. Mismatched keys: {abridge(mismatched)}.")
    if damaged := sorted(set(non_finite(state)) - set(non_finite(network.state_dict()))):
        raise InputError(f"{where} is damaged: it has NaN or infinity in {abridge(damaged)}.")
    network.load_state_dict(state)


def _from_transformers(given: dict[str, Any]) -> dict[str, Any]:
    """Rename transformers' keys to timm's, and fuse query, key and value into `qkv`."""
    renamed = {}
    for key, value in given.items():
        for pattern, replacement in _TRANSFORMERS_NAMES.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    for query in [key for key in renamed if ".attn.query." in key]:
        keys = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(key in renamed for key in keys):
            renamed[query.replace("query", "qkv")] = torch.cat([renamed.pop(key) for key in keys])
    return renamed
