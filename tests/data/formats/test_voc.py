"""Pascal VOC: its XML, its lists of splits and its instance masks."""

from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import VOCDetection

from detkit.config.schema import SplitSettings
from detkit.errors import InputError
from tests.coco_files import write_image
from tests.tool_files import SIZE, objects_of, read, ring_mask, write_file

PASCAL = "<source><database>The VOC2007 Database</database></source>"
LABELIMG = "<path>C:\\a.jpg</path><source><database>Unknown</database></source>"
ROBOFLOW = "<path>a.jpg</path><source><database>roboflow.com</database></source>"


def box(name="cat", corners=(11, 21, 30, 40), more=""):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return f"<object>{more}<name>{name}</name><bndbox>{sides}</bndbox></object>"


def write(root, stem, *objects, source=LABELIMG, size=SIZE):
    write_image(root / f"JPEGImages/{stem}.jpg")
    sides = "<size><height>{}</height><width>{}</width></size>".format(*size)
    lines = [f"<annotation><filename>{stem}.jpg</filename>{source}{sides}", *objects]
    return write_file(root / f"Annotations/{stem}.xml", "\n".join(lines) + "</annotation>")


def save_mask(path, values, palette=None):
    path.parent.mkdir(exist_ok=True)
    image = Image.fromarray(np.asarray(values, np.uint8))
    if palette:
        image.putpalette(palette)
    image.save(path)


@pytest.mark.parametrize(
    ("source", "corners", "expected"),
    [
        (PASCAL, (11, 21, 30, 40), (10, 20, 30, 40)),
        (PASCAL, (0, 1, 80, 60), (0, 0, 80, 60)),
        (LABELIMG, (11, 21, 30, 40), (11, 21, 30, 40)),
        (ROBOFLOW, (1, 21, 81, 41), (0, 20, 80, 40)),
        ("", (11, 21, 30, 40), (10, 20, 30, 40)),
        ("", (0, 21, 30, 40), (0, 21, 30, 40)),
        ("", (11.5, 21, 30, 40), (11.5, 21, 30, 40)),
    ],
)
def test_pixels_count_as_the_writer_counts_them(tmp_path, source, corners, expected):
    write(tmp_path, "a", box(corners=corners), source=source)
    found = read(tmp_path)
    assert found.train.format == "voc" and found.objects == [("cat", *expected)]
    assert found.counts == ({} if corners == expected else {"pixels_from_one": 1})


def test_it_agrees_with_torchvision(tmp_path):
    rng, expected = np.random.default_rng(0), []
    hand = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    for stem in "abc":
        corners = np.hstack([rng.integers(1, 30, (4, 2)), rng.integers(31, 60, (4, 2))])
        flags = [f"{hand}<difficult>{int(at == 1)}</difficult>" for at in range(4)]
        file = write(tmp_path, stem, *map(box, ["cat", "a &amp; b"] * 2, corners, flags))
        parsed = VOCDetection.parse_voc_xml(ElementTree.parse(file).getroot())
        expected += parsed["annotation"]["object"]
    found = read(tmp_path)
    assert found.objects == [(own["name"], *map(int, own["bndbox"].values())) for own in expected]
    assert found.train.objects["crowd"].tolist() == [own["difficult"] == "1" for own in expected]
    assert found.counts == {"shape_unread": 12, "object_difficult": 3}


def test_outlines_and_attributes(tmp_path):
    turned = "<cx>40</cx><cy>30</cy><w>40</w><h>4</h><angle>0.7853982</angle>"
    points = "<x1>1</x1><y1>2</y1><x2>9</x2><y2>2</y2><x3>9</x3><y3>8</y3>"
    more = f"<polygon>{points}</polygon><pose>Left</pose><truncated>1</truncated>"
    rotated = f"<object><name>ship</name><robndbox>{turned}</robndbox></object>"
    write(tmp_path, "a", rotated, box(more=more), size=(0, 0))
    found = read(tmp_path)
    assert found.mask(0)[40, 50] and not found.mask(0)[20, 50]
    assert found.objects[1] == ("cat", 1, 2, 9, 8) and found.train.size_of(0) == SIZE
    assert found.attributes == {"truncated": ["true"], "pose": ["Left"]}


def test_a_damaged_object_is_named_with_its_line(tmp_path):
    write(tmp_path, "a", box(), box(corners=(1, "", 3, 4)), "<object><name>x</name></object>")
    examples = read(tmp_path).problems["shape_damaged"].examples
    assert examples == ["a.xml, line 3: ymin is missing", "a.xml, line 4: it has no <bndbox>"]


@pytest.mark.parametrize(
    ("lists", "train", "val", "counts"),
    [
        ({"train": "a b", "val": "c", "trainval": "a b c", "test": "d"}, "ab", "c", {}),
        ({"trainval": "a b c", "val": "c", "cat_train": "d"}, "ab", "c", {"file_unlisted": 1}),
        ({"trainval": "a b c", "train": "a", "test": "d"}, "abc", None, {}),
        ({"Train": "A.jpg x", "Validation": "d c b"}, "a", "bcd", {"list_entry_unknown": 1}),
        ({"val": "JPEGImages\\a.jpg"}, "bcd", "a", {}),
        ({"default": "a b c d", "train": ""}, "abcd", None, {}),
    ],
)
def test_the_lists_give_the_splits(tmp_path, lists, train, val, counts):
    root = tmp_path / "VOCdevkit/VOC2007"
    for stem in "abcd":
        write(root, stem, box())
    for name, stems in lists.items():
        lines = "".join(f"{stem} \r\n\r\n" for stem in stems.split())
        write_file(root / f"ImageSets/Main/{name}.txt", "\ufeff" + lines)
    found = read(tmp_path)
    stems = [own and "".join(name[-5] for name in own.names) for own in (found.train, found.val)]
    assert stems == [train, val] and found.counts == counts


def test_the_rest_of_a_test_set_is_not_trained_on(tmp_path):
    for name in ("trainval", "test"):
        for stem in "ab":
            write(tmp_path / f"VOC{name}", stem, box())
        write_file(tmp_path / f"VOC{name}/ImageSets/Main/{name}.txt", "a")
    found = read(tmp_path)
    assert found.train.names.tolist() == ["VOCtrainval/JPEGImages/a.jpg"]
    assert found.counts == {"file_unlisted": 1, "file_unused": 1}


def test_a_list_can_be_named(tmp_path):
    for stem in "abc":
        write(tmp_path, stem, box())
    fold = write_file(tmp_path / "ImageSets/Main/fold1.txt", "a\nc\n")
    names = read(None, train=SplitSettings(annotations=str(fold))).train.names
    assert names.tolist() == ["JPEGImages/a.jpg", "JPEGImages/c.jpg"]


@pytest.mark.parametrize("values", [(1, 2), (2, 1)])
@pytest.mark.parametrize("is_colour", [False, True])
def test_each_instance_mask_goes_to_its_object(tmp_path, values, is_colour):
    write(tmp_path, "a", box("cat", (20, 10, 50, 30)), box("dog", (0, 40, 10, 50)))
    write(tmp_path, "b", box())
    write_file(tmp_path / "ImageSets/Main/train.txt", "a\nb")
    write_file(tmp_path / "ImageSets/Segmentation/train.txt", "a")
    indices = ring_mask() * values[0]
    indices[40:50, :10], indices[30] = values[1], 255
    palette = np.zeros((256, 3), np.uint8)
    palette[[1, 2, 255]] = [[128, 0, 0], [0, 128, 0], [224, 224, 192]]
    pixels = (palette[indices], None) if is_colour else (indices, palette.tobytes())
    save_mask(tmp_path / "SegmentationObject/a.png", *pixels)
    found = read(tmp_path)
    assert found.objects == [("cat", 20, 10, 50, 30), ("dog", 0, 40, 10, 50)]
    assert (found.mask(0) == ring_mask()).all() and found.mask(1).sum() == 100
    assert found.counts == {"file_unlisted": 1}


def test_masks_without_xml_take_their_classes_from_the_class_masks(tmp_path):
    write_image(tmp_path / "JPEGImages/a.jpg")
    table = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:9,9,9::\ndog:250,50,83::\n"
    write_file(tmp_path / "labelmap.txt", table)
    save_mask(tmp_path / "SegmentationObject/a.png", ring_mask()[..., None] * [128, 0, 0])
    save_mask(tmp_path / "SegmentationClass/a.png", ring_mask()[..., None] * [250, 50, 83])
    found = read(tmp_path)
    assert objects_of(found.train) == [("dog", 20, 10, 50, 30)] and not found.counts
    assert (found.mask() == ring_mask()).all()


def test_a_bad_mask_is_reported(tmp_path):
    write(tmp_path, "a", box())
    save_mask(mask := tmp_path / "SegmentationObject/a.png", np.ones((30, 40)))
    assert read(tmp_path).counts == {"mask_invalid": 1}
    mask.write_bytes(mask.read_bytes()[:50])
    with pytest.raises(InputError, match=r"a\.png cannot be read as a mask"):
        read(tmp_path)
