"""CVAT's XML, for images and for video."""

import itertools
from pathlib import Path

import pytest

from tests.coco_files import write_image
from tests.tool_files import objects_of, read, ring_mask, write_file

SVG = (
    '<line data-node-from="2" data-node-to="1"></line>'
    '<circle data-node-id="1" data-label-name="head"></circle>'
    '<circle data-node-id="2" data-label-name="tail"></circle>'
).replace("<", "&lt;")
LABELS = f"""<labels>
<label><name>dog</name><attributes>
  <attribute><name>age</name><input_type>number</input_type></attribute></attributes></label>
<label><name>cat</name><type>skeleton</type><svg>{SVG}</svg></label>
<label><name>head</name><parent>cat</parent></label>
<label><name>tail</name><parent>cat</parent></label>
<label><name>night</name><type>tag</type></label>
</labels>"""
VIDEO = """<start_frame>10</start_frame><stop_frame>18</stop_frame>
<frame_filter>step=2</frame_filter>
<original_size><width>80</width><height>60</height></original_size>"""


def tag(tag, *children, **fields):
    listed = " ".join(f'{key}="{value}"' for key, value in fields.items())
    return f"<{tag} {listed}>{''.join(children)}</{tag}>"


def box(*children, x=10, **fields):
    return tag("box", *children, **{"label": "dog"} | fields, xtl=x, ytl=20, xbr=x + 20, ybr=30)


def point(label, xy, **fields):
    return tag("points", label=label, points=xy, **fields)


def image(*shapes, name="a.png", **fields):
    return tag("image", *shapes, id=0, name=name, width=80, height=60, **fields)


def write(folder, *content, meta="", images=("a.png",)):
    for name in images:
        write_image(folder / "images" / name, format="PNG")
    header = f"<version>1.1</version><meta><task>{meta}{LABELS}</task></meta>"
    return write_file(folder / "annotations.xml", tag("annotations", header, *content))


def frames(*numbers):
    return [f"frame_{number:06d}.PNG" for number in numbers]


def test_every_shape(tmp_path):
    runs = [len(list(run)) for _, run in itertools.groupby(ring_mask()[10:30, 20:50].ravel())]
    rle = ", ".join(map(str, [0, *runs]))
    shapes = [
        box(tag("attribute", "3", name="age"), occluded=1),
        box(rotation=90),
        tag("polygon", label="dog", points="1,2;9.5,2;9,8"),
        tag("ellipse", label="dog", cx=40, cy=30, rx=20, ry=5, rotation=90),
        tag("mask", label="dog", rle=rle, left=20, top=10, width=30, height=20),
        box(rotation=45),
        tag("mask", label="dog", rle="1, 2", left=0, top=0, width=30, height=20),
        tag("polyline", label="dog", points="1,2;9,2;9,8"),
        tag("cuboid", label="dog"),
        tag("tag", label="night"),
        point("dog", "12,22;14,24"),
    ]
    write(tmp_path, image(*shapes))
    found = read(tmp_path)
    assert found.train.format == "cvat" and [c.name for c in found.train.classes] == ["dog", "cat"]
    boxes = [(10, 20, 30, 30), (15, 15, 25, 35), (1, 2, 9.5, 8), (35, 10, 45, 50), (20, 10, 50, 30)]
    assert found.objects[:5] == [("dog", *own) for own in boxes]
    assert (found.mask(4) == ring_mask()).all()
    assert found.mask(5)[30, 25] and not found.mask(5)[19, 25]
    assert found.attributes == {"occluded": ["true", "false"], "age": ["3"]}
    assert found.train.attributes["age"].has_numbers
    assert (found.counts["shape_unread"], found.counts["shape_damaged"]) == (4, 1)


def test_groups_and_skeletons(tmp_path):
    pieces = [
        tag("polygon", label="dog", points=p, group_id=1) for p in ("0,0;4,0;4,4", "9,9;9,5;5,5")
    ]
    alone = tag("skeleton", point("head", "40,40"), point("tail", "50,45", occluded=1), label="cat")
    points = point("head", "52,22", outside=1), point("tail", "55,25")
    grouped = [
        tag("skeleton", *points, label="cat", group_id=2),
        box(x=50, label="cat", group_id=2),
    ]
    write(tmp_path, image(*pieces, alone, *grouped))
    found = read(tmp_path, keypoints=True)
    assert found.objects == [("dog", 0, 0, 9, 9), ("cat", 50, 20, 70, 30), ("cat", 40, 40, 50, 45)]
    assert found.keypoints(1) == {"tail": [55, 25, 2]}
    assert found.keypoints(2) == {"head": [40, 40, 2], "tail": [50, 45, 1]}
    assert found.train.keypoints.edges == [["tail", "head"]]
    assert read(tmp_path).objects == found.objects


def test_a_project_has_a_split_for_each_subset(tmp_path):
    subsets = {"Train": 0, "Validation": 10, "default": 20, "Test": 30}
    content = [image(box(x=x), subset=name) for name, x in subsets.items()]
    write(tmp_path, *content, images=[f"{name}/a.png" for name in subsets])
    found = read(tmp_path)
    assert found.train.names.tolist() == ["images/Train/a.png", "images/default/a.png"]
    assert found.val.names.tolist() == ["images/Validation/a.png"]
    assert objects_of(found.val) == [("dog", 10, 20, 30, 30)]


def test_a_video_exported_for_images_names_its_frames_without_a_suffix(tmp_path):
    for task in "ab":
        write(tmp_path / task, image(box(), name="frame_000000"), images=frames(0))
    names = read(tmp_path).train.names
    assert names.tolist() == [f"{task}/images/frame_000000.PNG" for task in "ab"]


def test_a_track_is_in_its_frames_until_it_is_outside(tmp_path):
    keys = box(frame=10, x=0), box(frame=14, x=40), box(frame=16, x=40, outside=1)
    lost = tag("track", box(frame=18), label="cat")
    write(
        tmp_path,
        tag("track", *keys, label="dog"),
        lost,
        meta=VIDEO,
        images=frames(9, 10, 12, 14, 16),
    )
    found = read(tmp_path)
    assert found.train.names.tolist() == [f"images/{name}" for name in frames(10, 12, 14, 16)]
    assert found.objects == [("dog", x, 20, x + 20, 30) for x in (0, 20, 40)]
    assert found.train.objects["image"].tolist() == [0, 1, 2]
    assert found.problems["frame_absent"].examples == ["annotations.xml, frame 18"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_skeleton_track(tmp_path, is_nested):
    places = {"head": "10,10", "tail": "20,30"}
    if is_nested:
        inner = [tag("track", point("", xy, frame=12), label=name) for name, xy in places.items()]
        content = [tag("skeleton", frame=12), *inner]
    else:
        content = [tag("skeleton", *map(point, places, places.values()), frame=12)]
    write(tmp_path, tag("track", *content, label="cat"), meta=VIDEO, images=frames(12))
    assert read(tmp_path, keypoints=True).keypoints() == {"head": [10, 10, 2], "tail": [20, 30, 2]}


@pytest.mark.parametrize("names", [["8.png", "9.png", "10.png"], frames(1, 2, 3)])
def test_frames_of_other_names_are_matched_in_order(tmp_path, names):
    meta = "<start_frame>0</start_frame><stop_frame>2</stop_frame>"
    write(tmp_path, tag("track", box(frame=1), label="dog"), meta=meta, images=names)
    found = read(tmp_path)
    assert found.train.names[found.train.objects["image"]].tolist() == [f"images/{names[1]}"]
    assert found.counts["frames_by_order"] == 3


def test_each_video_keeps_to_its_own_frames(tmp_path):
    for clip in "ab":
        file = write(tmp_path, tag("track", box(frame=10), label="dog"), meta=VIDEO, images=())
        file.rename(tmp_path / f"{clip}.xml")
    write_image(tmp_path / "preview.png")
    write_image(tmp_path / "b/frame_000010.png")
    found = read(tmp_path, depth="optional")
    assert [Path(path).exists() for path in found.train.paths] == [False, True]
    assert found.train.names.tolist() == ["a/frame_000010", "b/frame_000010.png"]


def test_a_video_without_images_can_be_checked(tmp_path):
    write(tmp_path, tag("track", box(frame=10), label="dog"), meta=VIDEO, images=())
    found = read(tmp_path, depth="decode")
    assert len(found.objects) == 1 and {"frame_absent", "images_absent"} <= set(found.counts)
