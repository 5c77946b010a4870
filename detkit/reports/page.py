"""Fills a template. Everything is escaped, and the page's policy allows no script or request."""

import base64
import io
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from detkit.evaluation.table import show_figure
from detkit.inference.drawing import class_color
from detkit.utils.files import write_text

PICTURE_SIDE = 640


class Bar(NamedTuple):
    name: str
    value: float
    text: str
    note: str = ""


class Line(NamedTuple):
    """A curve in the unit square."""

    name: str
    color: str
    points: list[tuple[float, float]]


def css_color(label: int) -> str:
    """The class's colour in pictures, dark enough for a line on white."""
    return "#{:02x}{:02x}{:02x}".format(*(int(0.8 * part) for part in class_color(label)))


def embed(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": show_figure,
        "count_of": "{:,}".format,
        "share": "{:.0%}".format,
    }
    write_text(path, environment.get_template(template).render(values))
