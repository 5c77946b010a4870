"""Decides which frame each image's labels refer to: the listed size, or the file's, upright or not.

Sizes are arrays [N, 2] of height and width.
"""

import dataclasses

import numpy as np

from detkit.data.checks.habits import nearly_all
from detkit.data.checks.problems import Problems
from detkit.data.checks.repairs import RawSplit


def choose_frames(
    raw: RawSplit, shown: np.ndarray, orientations: np.ndarray, rotation: str, problems: Problems
) -> None:
    """Correct `raw.split.sizes`, and report every image whose frame is not plain.

    Args:
        shown: Each file's size after its EXIF rotation; zeros if it was not opened.
        orientations: Each file's EXIF orientation, [N].
        rotation: `data.exif_rotation`.
    """
    split, listed = raw.split, raw.split.sizes.copy()
    stored = np.where(orientations[:, None] >= 5, shown[:, ::-1], shown)
    if rotation == "ignore":
        raw.split, shown = dataclasses.replace(split, ignores_exif=True), stored
    is_open, is_listed, is_turned = shown[:, 0] > 0, listed[:, 0] > 0, (shown != stored).any(1)

    def report(kind: str, affected: np.ndarray) -> None:
        images = np.flatnonzero(affected)
        text = "{0}: listed as {2}x{1}, is {4}x{3}"
        examples = (text.format(split.names[n], *listed[n], *shown[n]) for n in images)
        problems.add(split.file, kind, examples, len(images))

    # A quarter turn, and a listed size that does not show whether the labels follow it.
    in_doubt = is_turned & (~is_listed | (listed == stored).all(1))
    differs = is_open & is_listed & ~in_doubt & (listed != shown).any(1)
    is_wrong = _fit_the_file(raw, differs, listed, shown)
    report("size_wrong", is_wrong)
    report("size_scaled", differs & ~is_wrong)
    # Decoding leaves an image unrotated if its frame has the shape of the stored pixels.
    is_sideways = differs & ~is_wrong & is_turned & (np.diff(listed) * np.diff(shown) < 0)[:, 0]
    is_upright = in_doubt.copy()
    if rotation == "apply":
        split.sizes[is_sideways] = listed[is_sideways, ::-1]
    elif rotation == "auto":
        # Label Studio shows photos upright, and its polygons fit the stored size in any case.
        voters = ~raw.is_polygon if raw.from_label_studio else None
        fit = _compare_fit(raw, in_doubt, shown, stored, voters)
        is_upright = _decide(fit, in_doubt, ~is_listed | raw.from_label_studio)
        is_plain = is_upright & (fit > 0) & (not raw.from_label_studio)
        report("exif_ignored", (in_doubt & ~is_upright) | is_sideways)
        report("size_wrong", is_plain & is_listed)
        report("exif_applied", is_upright & is_listed & ~is_plain)
        if not raw.from_label_studio:
            is_unseen = (orientations > 1) & ~is_turned  # a flip, a half turn, or a square image
            report("exif_unsure", is_unseen | (is_upright & ~is_listed & ~is_plain))
    use_file = is_wrong | (is_open & ~is_listed) | in_doubt
    split.sizes[use_file] = np.where((in_doubt & ~is_upright)[:, None], stored, shown)[use_file]

    if (among := is_upright & is_listed).any() and (raw.from_label_studio or rotation == "apply"):
        # Label Studio keeps a polygon as percentages, and exports them times the stored size.
        fit = _compare_fit(raw, among, stored, shown, raw.is_polygon)
        is_stretched = _decide(fit, among, raw.from_label_studio)
        raw.stretch_polygons(is_stretched, shown / stored.clip(1))


def _compare_fit(
    raw: RawSplit,
    among: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    objects: np.ndarray | None = None,
) -> np.ndarray:
    """Return [N]: 1 where more `objects` fit the size `first`, -1 for `second`, and else 0."""
    if not among.any():
        return np.zeros(len(among), np.int64)
    return among * np.sign(raw.count_misfits(second, objects) - raw.count_misfits(first, objects))


def _decide(fit: np.ndarray, among: np.ndarray, default: np.ndarray | bool) -> np.ndarray:
    """Answer a question for the images `among`, from their votes `fit`: 1, -1, or 0 to abstain.

    An image follows its own vote, unless that is an outlier. The others follow the majority.
    """
    ayes, noes = int((fit > 0).sum()), int((fit < 0).sum())
    most = max(ayes, noes)
    if ayes != noes and (most >= 2 or 5 * most >= among.sum()):
        if nearly_all(most, ayes + noes):
            return among & (ayes > noes)
        default = ayes > noes
    return among & np.where(fit == 0, default, fit > 0)


def _fit_the_file(
    raw: RawSplit, differs: np.ndarray, listed: np.ndarray, shown: np.ndarray
) -> np.ndarray:
    """Return a mask [N] of the images whose labels are in the file's pixels, not as listed."""
    fit = _compare_fit(raw, differs, shown, listed)
    is_swapped = differs & (listed == shown[:, ::-1]).all(1)
    # Labels at the top left fit both sizes; the other images show whether the listing is wrong.
    is_larger = differs & (shown > listed).any(1)
    is_habit = (fit > 0).sum() >= max(2, is_larger.sum() / 2)
    return (fit > 0) | ((fit == 0) & (is_swapped | (is_larger & is_habit)))
