"""The keys of `data`: where the data set is, and how it is read and loaded."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from detkit.config.schema.fields import Fraction, NonEmpty, section
from detkit.config.schema.traits import DataPath
from detkit.utils.files import user_path

LabelFormat = Literal[
    "auto",
    "coco",
    "yolo",
    "voc",
    "labelme",
    "via",
    "cvat",
    "label_studio",
    "label_images",
    "geojson",
]


@section
class SplitSettings:
    """`data.train`, `data.val` and `data.test`: where one split's files are."""

    annotations: str | None = None
    """The split's label file or folder of label files, if it is not found under `data.root`."""
    images: str | None = None
    """The folder of the split's images, if it is not found."""


@section
class DataSettings:
    """`data`: the data set, and how it is loaded."""

    root: DataPath[str | NonEmpty[str] | None] = None
    """The folder or zip that your labelling tool saved, one label file, or a list of these."""
    format: LabelFormat = "auto"
    """The format of the labels. `auto` tells it from the files."""
    class_attribute: str | None = None
    """The attribute that holds an object's class, in formats that leave it open, such as VIA."""
    mask_values: Literal["auto", "objects", "classes"] = "auto"
    """What the numbers in label images are. `auto`: objects, but a binary mask is cut up."""
    train: DataPath[SplitSettings] = SplitSettings()
    val: DataPath[SplitSettings] = SplitSettings()
    test: DataPath[SplitSettings] = SplitSettings()
    split: Literal["train", "val", "test"] = "val"
    """The split that `eval` scores."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction of the images that is held out if there is no validation split."""
    generate_shapes: bool = False
    """If no data is given, generate synthetic shapes in `output_dir/shapes` and train on them."""
    keep_empty: bool = True
    """Train on images without objects too."""
    crowds: Literal["ignore", "drop"] = "ignore"
    """`ignore` samples no background inside crowd regions; `drop` treats them as background."""
    exif_rotation: Literal["auto", "apply", "ignore"] = "auto"
    """Whether photos were labelled with their EXIF rotation applied. `auto` infers it."""
    crop_size: Annotated[int, Field(ge=32)] | None = None
    """Train on square crops of this size: at full resolution, unless you set a `short_side`."""
    repeat_threshold: Fraction = 0.0
    """Repeat-factor sampling: oversample classes that are in under this fraction of images."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Loader workers. `auto`: one per core, up to 16, for a GPU; one per 8 cores on a CPU."""
    cache_megabytes: NonNegativeInt = 1024
    """Cache as many decoded training images as fit into this much memory, if a tenth do."""

    @property
    def roots(self) -> list[str]:
        """`root` as a list."""
        return [self.root] if self.root and isinstance(self.root, str) else list(self.root or ())


def absolute_path(value: Any) -> Any:
    """Return the value of a `DataPath` key with its path, or its list of paths, made absolute."""
    if isinstance(value, list):
        return [absolute_path(item) for item in value]
    return str(user_path(value).resolve()) if value and isinstance(value, str) else value


@section
class ConvertSettings:
    """`convert`: how the checked data set is written."""

    format: Literal["coco", "yolo", "labelme"] = "coco"
    """The format to write. Only COCO holds everything that detkit reads."""
    copy_images: bool = True
    """Copy the images beside the labels, so that the folder is a whole `data.root`."""
    fixes: str | None = None
    """The `fixes.json` that the page of `audit` saved. The copy gets these corrections."""
