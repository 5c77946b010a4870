import os
import pickle
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageFilter

from detkit.config.schema import DataSettings, SplitSettings
from detkit.data.checks.problems import Problems
from detkit.data.formats.label_pixels import Runs
from detkit.data.loading import read_splits
from detkit.errors import InputError
from tests.coco_files import check, counts
from tests.noise import noise
from tests.raster_files import boxes_of, masks_of, save

# Two objects that touch, a ring, and one that spans the image's height.
LABELS = np.zeros((40, 60), np.uint8)
LABELS[2:10, 3:12], LABELS[2:10, 12:20], LABELS[20:36, 20:36], LABELS[:, 56:] = 1, 2, 3, 4
LABELS[25:31, 25:31] = 0
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 1)], np.uint8)


def photo(path, size=(40, 60)):
    return save(path, noise(path, size))


def read_one(root, pixels, name="a.png", **options):
    photo(root / "images/a.png")
    save(root / "masks" / name, pixels, **options)
    return check(root)


def as_sets(masks):
    return {mask.tobytes() for mask in masks}


def assert_objects(split, labels=LABELS, image=0):
    assert len(split.objects_of(image)) == len(values := np.unique(labels)[1:])
    assert as_sets(masks_of(split, image)) == as_sets(labels == value for value in values)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", LABELS),
        ("a.png", LABELS * 60),
        ("a.png", LABELS * np.uint16(256)),
        ("a.png", np.dstack([LABELS] * 3)),
        ("a.png", COLOURS[LABELS]),
        ("a.png", np.dstack([COLOURS[LABELS], np.full_like(LABELS, 255)])),
        ("a.png", np.dstack([255 - COLOURS[LABELS], (LABELS > 0) * np.uint8(255)])),
        ("a.png", np.dstack([LABELS, np.full_like(LABELS, 255)])),
        ("a.bmp", LABELS),
        ("a.tif", LABELS * np.uint16(1000)),
        ("a.tif", LABELS * np.int32(100_000)),
        ("a.tif", np.where(LABELS, LABELS + np.uint32(2**31), 0)),
        ("a.tif", LABELS.astype(np.int64)),
        ("a.TIF", LABELS.astype(np.float32)),
        ("a.tif", LABELS.astype(np.float64)),
    ],
)
def test_each_number_or_colour_is_an_object(tmp_path, name, pixels):
    split, found = read_one(tmp_path, pixels, name)
    assert_objects(split)
    assert boxes_of(split)["images/a.png"][0] == [3, 2, 12, 10]
    assert (split.format, found) == ("label_images", {})


@pytest.mark.parametrize("suffix", [".png", ".tif", ".gif"])
@pytest.mark.parametrize(
    ("indices", "palette"),
    [
        (LABELS, COLOURS),
        (LABELS, [(255, 255, 255), *[(9, 9, 200)] * 4]),  # alike, but other indices
        (4 - LABELS, COLOURS[::-1]),  # black is not the first
    ],
)
def test_a_palette_is_read_by_its_indices(tmp_path, suffix, indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(palette).tolist())
    image.save(tmp_path / f"a_mask{suffix}", optimize=False)
    photo(tmp_path / "a.png")
    assert_objects(check(tmp_path)[0])


def test_void_and_a_coloured_background_are_reported(tmp_path):
    void = np.where(np.arange(60) == 45, -1, LABELS.astype(np.int16))
    split, found = read_one(tmp_path / "signed", void, "a.tif")
    assert_objects(split)
    assert found == {"mask_void": 1}
    image = Image.fromarray(void.astype(np.uint8))
    image.putpalette([*COLOURS.ravel().tolist(), *[0] * 750, 224, 224, 192])
    image.save(photo(tmp_path / "voc/a.png").with_name("a_mask.png"))
    assert_objects(check(tmp_path / "voc")[0])
    split, found = read_one(tmp_path / "white", 255 - COLOURS[LABELS])
    assert_objects(split)
    assert found == {"mask_background": 1}


def blurred(mask):
    return np.asarray(Image.fromarray(mask * np.uint8(255)).filter(ImageFilter.GaussianBlur(0.6)))


@pytest.mark.parametrize(
    ("name", "change", "is_thresholded"),
    [
        ("a.png", lambda mask: mask, False),
        ("a.png", lambda mask: mask.astype(np.uint8), False),
        ("a.png", lambda mask: mask * np.uint8(255), False),
        ("a.png", lambda mask: mask[:, :, None] * np.uint8([128, 0, 0]), False),
        ("a.png", lambda mask: mask[:, :, None] * np.uint8([0, 0, 0, 255]), False),
        ("a.tif", lambda mask: mask * np.uint16(65535), False),
        ("a.tif", lambda mask: mask, False),
        ("a.jpg", lambda mask: mask * np.uint8(255), True),
        ("a.jpg", lambda mask: mask[:, :, None] * np.uint8([255, 255, 255]), True),
        ("a.png", blurred, True),
        ("a.png", lambda mask: blurred(mask)[:, :, None] * np.uint8([0, 1, 0]), True),
        ("a.tif", lambda mask: blurred(mask) / np.float32(255), True),
    ],
)
def test_a_binary_mask_is_cut_into_pieces(tmp_path, name, change, is_thresholded):
    split, found = read_one(tmp_path, change(LABELS > 0), name)
    assert_objects(split, np.where(LABELS == 2, 1, LABELS))
    assert found == {"mask_cut": 1} | ({"mask_thresholded": 1} if is_thresholded else {})


def test_imagejs_inverted_mask_is_read_as_stored(tmp_path):
    split, _ = read_one(tmp_path, (LABELS == 3) * np.uint8(255), "a.tif", photometric="miniswhite")
    assert_objects(split, LABELS == 3)


def test_255_objects_are_not_taken_for_blur(tmp_path):
    labels = np.arange(256, dtype=np.uint8).reshape(16, 16).repeat(3, 0).repeat(3, 1)
    photo(tmp_path / "a.png", (48, 48))
    save(tmp_path / "a_mask.png", labels)
    assert_objects(check(tmp_path)[0], labels)


def test_a_lone_object_among_label_images_stays_whole_in_any_split(tmp_path):
    lone = np.isin(LABELS, [1, 3]).astype(np.uint8)
    for name, labels in {"train/a": LABELS, "val/b": lone}.items():
        photo(tmp_path / f"{name}.png")
        save(tmp_path / f"{name}_masks.png", labels)
    _, val = read_splits(DataSettings(root=str(tmp_path)), "headers", Problems())
    assert_objects(val, lone)


def test_mask_values_settles_what_the_numbers_are(tmp_path):
    classes = np.zeros((40, 60), np.uint8)
    classes[2:8, ::6], classes[20:28, 3:27:6] = 1, 7
    split, found = read_one(tmp_path, classes)
    assert (len(split.objects), found) == (2, {"mask_scattered": 1})
    split, found = check(tmp_path, mask_values="classes")
    assert [own.name for own in split.classes] == ["1", "7"] and found == {}
    assert split.objects_per_class().tolist() == [10, 4]
    save(tmp_path / "masks/a.png", (classes > 0) * np.uint8(255))
    assert len(check(tmp_path, mask_values="objects")[0].objects) == 1


def test_a_mask_with_a_white_background_is_reported(tmp_path):
    assert "mask_filled" in read_one(tmp_path, (LABELS != 1) * np.uint8(255))[1]


def flood_fill(numbers):
    unseen, pieces = {*map(tuple, np.argwhere(numbers).tolist())}, []
    while unseen:
        piece = [unseen.pop()]
        for y, x in piece:
            around = {(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)} & unseen
            piece += (same := [at for at in around if numbers[at] == numbers[y, x]])
            unseen -= set(same)
        pieces.append(frozenset(piece))
    return set(pieces)


@pytest.mark.parametrize("seed", range(12))
def test_pieces_are_those_of_a_flood_fill(seed, monkeypatch):
    monkeypatch.setattr("detkit.data.formats.label_pixels._STRIP_PIXELS", 100)
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 40, 2)
    numbers = rng.integers(1, 2 + seed % 3, size) * (rng.random(size) < 0.25 + seed / 20)
    runs, found = Runs.of(numbers), {}
    for start, end, piece in zip(runs.starts, runs.ends, runs.pieces(), strict=True):
        found.setdefault(piece, set()).update(divmod(at, size[0])[::-1] for at in range(start, end))
    assert set(map(frozenset, found.values())) == flood_fill(numbers)


def test_memory_does_not_grow_with_pixels_times_objects():
    numbers = np.arange(400, dtype=np.uint16).reshape(20, 20).repeat(30, 0).repeat(30, 1)
    tracemalloc.start()
    runs = Runs.of(numbers)
    count, (_, peak) = len(list(runs.masks(runs.numbers))), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 399 and peak < 16 * numbers.size


def numbered(root, image, mask, numbers=(1, 2, 10)):
    """Write pairs in which mask n has one object, n pixels wide. Return the right boxes."""
    for number in numbers:
        photo(root / image.format(number))
        save(
            root / mask.format(number),
            np.pad(np.ones((5, number), np.uint8), [(0, 35), (0, 60 - number)]),
        )
    return {image.format(number): [[0, 0, number, 5]] for number in numbers}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.tif", "masks/{}.tif"),
        ("{:03}_img.png", "{:03}_masks.png"),
        ("cell_seg/c{}.ome.tif", "cell_seg/c{}_cp_masks.png"),
        ("PNGImages/FudanPed{:05}.png", "PedMasks/FudanPed{:05}_mask.png"),
        ("Images/IMG_{}.JPG", "Ground Truth/img_{}-GT.PNG"),
        ("raw/img_{}.png", "labels/mask_{:02}.png"),
        ("img/Zelle ä {}.jpg", "gt/mask_Zelle a\u0308 {}.jpg.png"),
        ("X/{}.tif", "Y/{}.tif"),
        ("mask_data/{}.png", "mask_data/{}_label.png"),
        ("sample{}/image.png", "sample{}/mask.png"),
        ("JPEGImages/clip{}/00000.jpg", "Annotations/clip{}/00000.png"),
        ("scans/crack/{}.png", "ground_truth/crack/{}_mask.png"),
        ("01/t{:03}.tif", "01_GT/SEG/man_seg{:03}.tif"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
        ("images/a{}.png", "masks/a{}_nuclei.png"),
    ],
)
def test_files_pair_by_name(tmp_path, image, mask):
    expected = numbered(tmp_path, image, mask)
    split, found = check(tmp_path)
    assert boxes_of(split) == expected
    assert found.keys() <= {"mask_cut", "mask_paired_loosely"}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("ROLE/images/{}.png", "ROLE/masks/{}.png"),
        ("images/ROLE/{}.png", "labels/ROLE/{}.png"),
        ("ROLE/{}.png", "ROLE_masks/{}_mask.png"),
        ("ROLE_{}.png", "ROLE_{}_anno.png"),
    ],
)
def test_splits_keep_their_own_namesakes(tmp_path, image, mask):
    expected = [
        numbered(tmp_path, image.replace("ROLE", role), mask.replace("ROLE", role), numbers)
        for role, numbers in (("train", (1, 2)), ("val", (2, 3)))
    ]
    splits = read_splits(DataSettings(root=str(tmp_path)), "headers", problems := Problems())
    assert list(map(boxes_of, splits)) == expected
    assert counts(problems).keys() == {"mask_cut"}


def test_two_folders_of_any_name_can_be_given(tmp_path, monkeypatch):
    numbered(tmp_path, "here/{}.png", "there/{}_x.png")
    monkeypatch.chdir(tmp_path)
    split, _ = read_splits(
        DataSettings(train=SplitSettings(annotations="there", images="here")), "headers", Problems()
    )
    assert boxes_of(split) == {f"{n}.png": [[0, 0, n, 5]] for n in (1, 2, 10)}
    with pytest.raises(InputError, match="images=FOLDER"):
        read_splits(DataSettings(train=SplitSettings(annotations="there")), "headers", Problems())


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("f{0}e/images/f{0}e.png", "f{0}e/masks/9c{1}.png"),
        ("images/{0}.png", "masks/{0}/{1}.png"),
        ("images/scan{0}.png", "masks/scan{0}_cell_{1}.png"),
    ],
)
def test_a_file_for_each_object(tmp_path, image, mask):
    in_pieces = np.where(LABELS == 3, 1, LABELS)
    for number, values in {1: (1, 2, 4), 2: (1,)}.items():
        photo(tmp_path / image.format(number))
        for value in values:
            save(tmp_path / mask.format(number, value), (in_pieces == value) * np.uint8(255))
    split, found = check(tmp_path)
    assert_objects(split, in_pieces)
    assert_objects(split, in_pieces == 1, image=1)
    assert found.keys() <= {"mask_per_object", "mask_paired_loosely"}


def test_unpaired_spare_and_misfitting_files_are_reported(tmp_path):
    expected = numbered(tmp_path, "images/{}.png", "masks/{}_masks.png")
    photo(tmp_path / "images/unlabelled.png")
    photo(tmp_path / "images/wide.png", (40, 90))
    for name in ("wide", "7", "1_cp", "2_3"):
        save(tmp_path / f"masks/{name}_masks.png", LABELS)
    (tmp_path / "masks/._1_masks.png").write_text("litter")
    split, found = check(tmp_path, mask_values="objects")
    assert boxes_of(split) == expected
    assert found == {"image_unpaired": 1, "mask_unpaired": 1, "mask_spare": 2, "mask_misfit": 1}


def test_a_mask_never_takes_another_clips_frame(tmp_path):
    expected = numbered(tmp_path, "images/a/{}.png", "masks/a/{}.png", (1, 2))
    expected |= numbered(tmp_path, "images/b/{}.png", "masks/b/{}.png", (1, 2))
    (tmp_path / "images/a/2.png").unlink()
    (tmp_path / "masks/b/2.png").unlink()
    split, found = check(tmp_path, mask_values="objects")
    assert split.names.tolist() == ["images/a/1.png", "images/b/1.png"]
    assert found == {"image_unpaired": 1, "mask_unpaired": 1}


def test_a_smaller_mask_is_scaled_and_an_empty_one_is_a_background(tmp_path):
    photo(tmp_path / "images/b.png", (80, 120))
    save(tmp_path / "masks/b.png", LABELS)
    split, found = read_one(tmp_path, 0 * LABELS)
    assert split.objects_per_image().tolist() == [0, 4] and found == {"size_scaled": 1}


def test_ambiguous_pairs_are_refused(tmp_path):
    numbered(tmp_path / "1", "images/{}.png", "masks/nuclei/{}.png")
    numbered(tmp_path / "1", "images/{}.png", "masks/cells/{}.png")
    with pytest.raises(InputError, match=r"several label images.*data.train.annotations"):
        check(tmp_path / "1")
    numbered(tmp_path / "2", "red/{}.png", "masks/{}.png")
    numbered(tmp_path / "2", "green/{}.png", "masks/{}.png")
    with pytest.raises(InputError, match=r"could belong to.*data.train.images"):
        check(tmp_path / "2")


def test_stacks_pair_frame_by_frame(tmp_path):
    frames = np.stack([np.roll(LABELS, 2 * n, 0) for n in range(5)])
    save(tmp_path / "a.tif", noise(0, (5, 40, 60)), imagej=True, metadata={"axes": "TYX"})
    save(tmp_path / "a_masks.tif", frames)
    save(tmp_path / "b.tif", noise(1, (6, 40, 60)))
    save(tmp_path / "b_masks.tif", frames)
    split, found = check(tmp_path, "decode")
    assert split.names.tolist() == [f"a.tif#frame={n}" for n in range(5)]
    for number, labels in enumerate(frames):
        assert_objects(split, labels, number)
    assert found == {"mask_misfit": 1}


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (LABELS * np.float32(300.25), {}, "fractions"),
        (np.stack([LABELS, LABELS // 2]), {"imagej": True}, "2 channels"),
        (None, {}, "cannot be read"),
    ],
)
def test_what_is_no_label_image_is_named(tmp_path, pixels, options, cause):
    photo(tmp_path / "images/a.png")
    file = save(tmp_path / "masks/a.tif", LABELS if pixels is None else pixels, **options)
    if pixels is None:
        file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(InputError, match=rf"a\.tif.*{cause}"):
        check(tmp_path, announce=True)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_cellposes_pickles_are_never_opened(tmp_path):
    photo(tmp_path / "cell.png")
    (tmp_path / "cell_seg.npy").write_bytes(pickle.dumps(MakesFolder(tmp_path / "opened")))
    with pytest.raises(InputError, match=r"cell_seg.npy is a pickle.*PNG or TIFF"):
        check(tmp_path)
    numbered(tmp_path, "{}.png", "{}_masks.png")
    assert check(tmp_path)[1]["mask_pickled"] == 1
    assert not (tmp_path / "opened").exists()


def test_stardists_sample(real_data):
    split, found = check(real_data / "data/formats/label_images")
    assert (len(split), len(split.objects), found) == (1, 125, {})
