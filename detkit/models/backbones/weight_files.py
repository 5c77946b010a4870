"""A backbone's weights from a file."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from detkit.errors import InputError, abridge

# From the names that Hugging Face's transformers gives to DINOv2's and ViT's layers, to timm's.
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


def load_file(network: nn.Module, name: str, path: Path) -> None:
    where = f"model.backbone.pretrained={path}"
    if not path.is_file():
        raise InputError(f"{where}: there is no such file.")
    try:
        given = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise InputError(f"{where} is damaged, or holds more than weights.") from error
    if any(key.endswith(".attention.attention.query.weight") for key in given):
        given = _from_transformers(given)
    # timm's feature extractors flatten `stages.0` to `stages_0`, or wrap the whole model.
    given = {key.replace(".", "_"): value for key, value in given.items()}
    for wrapped in ("model", "body"):
        is_wrapper = all(key.startswith(f"{wrapped}.") for key in network.state_dict())
        if is_wrapper and not any(key.startswith(f"{wrapped}_") for key in given):
            network = network.get_submodule(wrapped)

    wanted, misfits = network.state_dict(), []
    for key, own in wanted.items():
        value = given.pop(key.replace(".", "_"), None)
        if isinstance(value, Tensor) and value.shape == own.shape:
            wanted[key] = value
        elif not key.endswith("num_batches_tracked"):
            misfits.append(key)
    # Further blocks of a stage mean a deeper network; the classifier is expected to be left over.
    stages = tuple(
        f"{stage}_"
        for stage, part in network.named_children()
        if part.state_dict() and stage != "head"
    )
    misfits += [
        key
        for key in given
        # Older files hold tables that timm now works out.
        if key.startswith(stages) and not key.endswith(("attn_mask", "position_index"))
    ]
    if misfits:
        raise InputError(f"{where} does not hold a {name}. These do not fit: {abridge(misfits)}.")
    network.load_state_dict(wanted)


def _from_transformers(given: dict[str, Any]) -> dict[str, Any]:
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
