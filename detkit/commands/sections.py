"""The config keys that each command reads. Any other on its command line is an error."""

_COMMON = ("output_dir", "overwrite", "seed", "device")
_MODEL = ("model", "preprocess", "class_names")

SECTIONS = {
    "train": (
        *_COMMON,
        "weights",
        "resume",
        "data",
        "train",
        "optim",
        "augment",
        "auto",
        *_MODEL,
        "predict",
    ),
    "eval": ("checkpoint", "predictions", *_COMMON, "data", *_MODEL, "predict"),
    "predict": ("checkpoint", "input", "resume", *_COMMON, "predict", *_MODEL),
    "export": ("checkpoint", "format", "export", "input", *_COMMON, "predict", *_MODEL),
    "check_data": (*_COMMON, "data", "auto", *_MODEL),
    "convert": ("convert", "output_dir", "overwrite", "data", "model.keypoint_head"),
    "audit": ("checkpoint", "audit", *_COMMON, "data", *_MODEL, "predict"),
    "add_masks": (
        *("add_masks", "convert.format", "convert.copy_images", "resume", *_COMMON, "data"),
        *("preprocess.bands", "preprocess.levels", "preprocess.pages", "model.keypoint_head"),
    ),
    "benchmark": (
        *("suite", "sets", "compile_baseline", "checkpoint", "input", *_COMMON),
        *("data", "train", "preprocess.short_side"),
    ),
    "doctor": (),
}
