"""What a training loop of the user's own needs: data, batches and a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from detkit.checkpoint.format import Checkpoint, describe_model, save_checkpoint
from detkit.checkpoint.unwrapping import built_weights, find_model
from detkit.config.schema import Settings
from detkit.config.user_code import instantiate
from detkit.data.loading import TrainingData
from detkit.data.pipeline import plain_loaders
from detkit.data.pipeline.collate import collate
from detkit.data.pipeline.plain_objects import make_example
from detkit.data.pipeline.transforms import resize_and_crop
from detkit.errors import InputError, abridge
from detkit.images.arrays import ImageLike, as_image
from detkit.images.resizing import resized_size
from detkit.images.windowed import load
from detkit.models.rcnn import RCNN
from detkit.structures import Category, Images, Targets
from detkit.training.starting_weights import StartingWeights, build_initial_model
from detkit.utils.devices import choose_device
from detkit.utils.files import make_folder, user_path


class Data:
    """A checked data set with the settings that suit it. `load_data` makes one.

    Attributes:
        class_names: The classes, in the order of their labels.
    """

    class_names: list[str]

    def __init__(
        self, settings: Settings, data: TrainingData, start: StartingWeights | None
    ) -> None:
        """Internal: `load_data` calls this."""
        self._settings, self._data, self._start = settings, data, start
        self._device = choose_device(settings.device)
        self.class_names = [category.name for category in data.train.classes]

    def build_model(self) -> RCNN:
        """Build the model that `train` would. Its new layers draw on PyTorch's global seed.

        Returns:
            A new model on the CPU, with the classes, anchors and image size chosen for this data.
        """
        model = build_initial_model(self._settings, self._data.train.classes, self._start)
        model.origin = model.origin and model.origin._replace(held_out=self._data.held_out)
        return model

    def train_loader(self, first_epoch: int = 0) -> DataLoader[Any]:
        """Make a loader of the shuffled, augmented batches that `train` uses.

        Args:
            first_epoch: Where a resumed loop goes on, from 0.

        Returns:
            A loader of `(Images, Targets)`; each pass over it is the next epoch. Under
            `torch.distributed` it gives this process's share of each batch.
        """
        extra = [instantiate(entry, "augment.extra") for entry in self._settings.augment.extra]
        return plain_loaders.train_loader(
            self._data.train, self._settings, self._device, first_epoch, extra
        )

    def val_loader(self) -> DataLoader[Any]:
        """Make a loader of the validation images, resized and without augmentation.

        Returns:
            A loader of `(Images, Targets)`. Under `torch.distributed` it gives this process's
            share of the images.
        """
        return plain_loaders.val_loader(self._data.val, self._settings, self._device)


def make_batch(
    model: nn.Module, images: Sequence[ImageLike], objects: Sequence[Mapping[str, Any]]
) -> tuple[Images, Targets]:
    """Resize and pad plain images and labels into a batch, by the rule that prediction uses.

    Args:
        model: The model from `build_model` that the batch is for.
        images: Paths, PIL images, arrays or tensors, as `Predictor` takes them.
        objects: A dict for each image, in its own pixels: `boxes` [N, 4] as x1, y1, x2, y2, and
            `labels` [N] from 0. If the model has the head, also binary `masks` [N, H, W],
            `keypoints` [N, K, 3], and `attributes`: N values by name, None where not labelled.

    Returns:
        The arguments of `model.losses`, on the CPU. Boxes are clipped to their image, and an empty
        mask counts as not labelled.

    Raises:
        InputError: A field is missing or misshapen, or a box or a label is impossible.
    """
    settings, classes, *_ = find_model(model)[1]
    if len(images) != len(objects) or len(images) == 0 or isinstance(objects, Mapping):
        raise InputError("make_batch takes a list of images, and a list with a dict for each.")
    examples = []
    for number, (image, own) in enumerate(zip(images, objects, strict=True)):
        picture = load(as_image(image, settings.preprocess))
        try:
            example = make_example(picture, own, settings.model, len(classes))
        except ValueError as error:
            raise InputError(f"make_batch: in image {number}, {error}.") from None
        size = resized_size((picture.height, picture.width), settings.preprocess)
        examples.append(resize_and_crop(example, size, (0, 0), size))
    return collate(examples)


def save(model: nn.Module, path: str | os.PathLike[str], class_names: Sequence[str]) -> None:
    """Write a checkpoint for `Predictor`, `eval`, `export` and `weights=`.

    Args:
        model: A model from `build_model`. It or its parts may be wrapped by `torch.compile` or
            DistributedDataParallel. LoRA on linear layers is merged into the saved weights.
        path: The file, which is replaced only once the new one is complete.
        class_names: The classes, in the order of their labels and without the background.

    Raises:
        InputError: The names do not fit the model, or it has weights that its settings do not
            describe.
    """
    inner, origin = find_model(model)
    names = [class_names] if isinstance(class_names, str) else list(map(str, class_names))
    if len(names) != len(origin.classes) or len(set(names)) < len(names):
        raise InputError(
            f"The model has {len(origin.classes)} classes without the background, so class_names "
            f"needs as many different names, and not: {abridge(names, 12) or 'none'}."
        )
    classes = origin.classes  # with the ids of the data, or of the starting weights
    if names != [category.name for category in classes]:
        classes = [Category(id, name) for id, name in enumerate(names, start=1)]
    settings, weights = describe_model(origin.settings), built_weights(inner, origin)
    file = user_path(path)
    make_folder(file.parent)
    save_checkpoint(file, Checkpoint(settings, classes, weights, origin.licence, origin.held_out))
