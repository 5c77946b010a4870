"""What holds for the files of every labelling tool: telling them apart, and how they are saved."""

import codecs
import re

import pytest

from detkit.data.formats.base import Tree
from detkit.data.formats.registry import FORMATS
from detkit.data.formats.xml_file import read_xml
from detkit.errors import InputError
from tests.coco_files import content, write_image
from tests.tool_files import read, write_file

SAMPLES = {
    "voc": """<annotation>
<filename>a.png</filename><path>a.png</path>
<object><name>bär</name>
<bndbox><xmin>20</xmin><ymin>30</ymin><xmax>60</xmax><ymax>36</ymax></bndbox></object>
</annotation>""",
    "cvat": """<?xml version="1.0"?>
<annotations><image id="0" name="a.png" width="80" height="60">
<box label="bär" xtl="20" ytl="30" xbr="60" ybr="36"/>
</image></annotations>""",
    "labelme": """{"imagePath": "a.png",
"shapes": [{"label": "bär", "shape_type": "rectangle",
"points": [[20, 30], [60, 36]]}]}""",
    "via": """{"a.png1": {"filename": "a.png",
"regions": [{"region_attributes": {"name": "bär"},
"shape_attributes": {"name": "rect", "x": 20, "y": 30, "width": 40, "height": 6}}]}}""",
    "label_studio": """[{"data": {"image": "a.png"},
"annotations": [{"result": [{"original_width": 80, "original_height": 60,
"value": {"x": 25, "y": 50, "width": 50, "height": 10, "rectanglelabels": ["bär"]}}]}]}]""",
}


def upper_names(text):
    return re.sub(r'</?\w+|"\w+":|(?<!"1.0)(?<!xml) \w+=|a\.png', lambda own: own[0].upper(), text)


SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", " \r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "upper case": lambda text: upper_names(text).encode(),
}


def file_name(format):
    return "a.xml" if SAMPLES[format].startswith("<") else "a.json"


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("format", SAMPLES)
def test_however_it_is_saved_it_reads_the_same(tmp_path, format, saving):
    write_image(tmp_path / "a.png")
    name = file_name(format).upper() if saving == "upper case" else file_name(format)
    (tmp_path / name).write_bytes(SAVINGS[saving](SAMPLES[format]))
    (tmp_path / f"._{name}").write_bytes(b"\0\5\x16\7")
    found = read(tmp_path)
    assert found.train.format == format and found.objects == [("bär", 20, 30, 60, 36)]
    assert read(tmp_path / name).train.paths.tolist() == [str(tmp_path / "a.png")]


@pytest.mark.parametrize("format", SAMPLES)
def test_a_truncated_file_is_named_with_its_line(tmp_path, format):
    write_file(tmp_path / file_name(format), text := SAMPLES[format][:-5])
    with pytest.raises(InputError, match=rf"a\.\w+.*line {text.count(chr(10)) + 1}.*truncated"):
        read(tmp_path)


def test_no_format_claims_other_files(tmp_path):
    for format, text in SAMPLES.items():
        write_file(tmp_path / format / file_name(format), text)
    write_file(tmp_path / "other/train.json", content())
    write_file(tmp_path / "other/info.json", {"imagePath": "a.png", "imageHeight": 3})
    write_file(tmp_path / "other/a.tif.aux.xml", "<PAMDataset><size>3</size></PAMDataset>")
    write_file(tmp_path / "other/boxes.csv", "filename,xmin\na.png,1")
    for format in SAMPLES:
        files = [file for own in FORMATS[format].find(Tree(tmp_path)) for file in own.files]
        assert files == [tmp_path / format / file_name(format)]


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]>',
        '<!DOCTYPE a [<!ENTITY d "aaaa"><!ENTITY e "&d;&d;&d;&d;">]>',
        '<!DOCTYPE a [<!ENTITY % p SYSTEM "other.txt">%p;]>',
        '<!DOCTYPE a [<!ATTLIST a b CDATA "repeated for every element">]>',
        '<!DOCTYPE a SYSTEM "other.txt">',
    ],
)
def test_entities_are_refused(tmp_path, doctype):
    write_file(tmp_path / "other.txt", '<!ENTITY e "private">')
    with pytest.raises(InputError, match=r"a\.xml, line 2: entities"):
        read_xml(write_file(tmp_path / "a.xml", f"\n{doctype}<a>&e;</a>"))


def test_xml_follows_its_declared_encoding(tmp_path):
    text, file = '<?xml version="1.0" encoding="{}"?><a>bär</a>', tmp_path / "a.xml"
    file.write_bytes(text.format("ISO-8859-1").encode("latin-1"))
    assert read_xml(file).text == "bär"
    for name in ("UTF-8", "GB2312", "unheard-of"):
        file.write_bytes(text.format(name).encode("latin-1"))
        with pytest.raises(InputError, match=r"line 1.*UTF-8"):
            read_xml(file)


@pytest.mark.parametrize(
    ("folder", "images", "objects"),
    [
        ("voc", 30, 32),
        ("labelme", 12, 25),
        ("labelme_embedded", 1, 40),
        ("labelme_shapes", 1, 5),
        ("via", 70, 164),
        ("cvat/for_images", 2, 3),
        ("cvat/for_video", 2, 1),
    ],
)
def test_published_samples(real_data, tmp_path, monkeypatch, folder, images, objects):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    splits = list(filter(None, read(real_data / "data/formats" / folder)[:2]))
    assert sum(map(len, splits)) == images
    assert sum(len(split.objects) for split in splits) == objects
