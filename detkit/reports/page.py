"""Renders report templates. Values are escaped, and a page can run only its own script, if any."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from detkit.evaluation.table import format_metric
from detkit.inference.drawing import class_color
from detkit.utils.files import write_text

PICTURE_SIDE = 640
_TEMPLATES = Path(__file__).with_name("templates")


class Bar(NamedTuple):
    """One row of a bar chart."""

    name: str
    value: float
    text: str
    note: str = ""


class Line(NamedTuple):
    """One curve of a line chart, in the unit square."""

    name: str
    color: str
    points: list[tuple[float, float]]


def css_color(label: int) -> str:
    """Return the class's colour in pictures as CSS, darkened for a line on white."""
    return "#{:02x}{:02x}{:02x}".format(*(int(0.8 * part) for part in class_color(label)))


def embed(picture: Image.Image) -> str:
    """Return `picture` as a JPEG data URL."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_page(path: Path, template: str, script: str = "", **values: Any) -> None:
    """Render `template` with `values` and the file `script`, and write it to `path`."""
    code = (_TEMPLATES / script).read_text("utf-8") if script else ""
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    values |= {"script": code, "script_hash": digest if script else ""}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "metric": format_metric,
        "thousands": "{:,}".format,
        "percent": "{:.0%}".format,
    }
    write_text(path, environment.get_template(template).render(values))
