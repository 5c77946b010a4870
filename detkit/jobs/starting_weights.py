"""The trained model that a new run starts from, if any."""

from typing import Any, NamedTuple

from detkit import schema
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.config.compose import Config
from detkit.restore import ARCHITECTURE


class StartingWeights(NamedTuple):
    name: str
    checkpoint: Checkpoint
    settings: dict[str, Any]  # what the run takes over, above its preset and below the user's keys


def find_starting_weights(config: Config) -> StartingWeights | None:
    if (name := config.settings().weights) is None:
        return None
    checkpoint = read_checkpoint(name)
    return StartingWeights(name, checkpoint, schema.select(checkpoint.settings, ARCHITECTURE))
