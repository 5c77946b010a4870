"""`_self_` in a user's `defaults` list, against Hydra itself."""

import shutil

import hydra
import pytest
from omegaconf import OmegaConf

from detkit.config import presets, schema
from detkit.config.compose import Config

FILES = {
    "a": "seed: 1\noptim: {momentum: 0.1, warmup_steps: 1}",
    "b": "optim: {momentum: 0.2}\ntrain: {patience: 2}",
    "lite": "defaults: [finetune_lite, _self_]\nseed: 3",
}
OWN = """
seed: 9
output_dir: runs/${seed}_${train.batch_size}_${optim.momentum}
optim: {momentum: 0.9, warmup_steps: 9}
train: {batch_size: 9, patience: 9}
model: {backbone: {name: own}}
"""


@pytest.mark.filterwarnings("ignore:.*missing `_self_`")
@pytest.mark.parametrize(
    "defaults",
    [
        "finetune_lite",
        "finetune_lite, _self_",
        "_self_, finetune_lite",
        "_self_, lite",
        "finetune_lite, a, b",
        "finetune_lite, _self_, a, b",
        "finetune_lite, a, _self_, b",
        "finetune_lite, b, a, _self_",
        "_self_, finetune_lite, b",
        "finetune_lite, _self_, {override backbone: resnet50}",
        "_self_, finetune_lite, {override backbone: resnet50}",
    ],
)
def test_a_files_values_apply_where_self_stands(tmp_path, defaults):
    theirs = shutil.copytree(presets.FOLDER, tmp_path / "theirs")
    for name, text in (FILES | {"my": f"defaults: [{defaults}]{OWN}"}).items():
        (tmp_path / f"{name}.yaml").write_text(text)
        (theirs / f"{name}.yaml").write_text(text)
    with hydra.initialize_config_dir(str(theirs), version_base="1.3"):
        expected = OmegaConf.to_container(hydra.compose("my", ["seed=5"]), resolve=True)
    values = Config(tmp_path / "my.yaml", {"seed": 5}).values()
    assert schema.without_auto(values) == schema.flatten(expected)
