"""Parses an XML label file into elements that know their line. Entities are refused."""

import codecs
import dataclasses
from pathlib import Path
from xml.parsers import expat

from detkit.errors import InputError, first_line
from detkit.utils.files import read_bytes

MAX_FILE_BYTES = 1 << 30


@dataclasses.dataclass(slots=True, eq=False)
class Element:
    """An XML element. Its tag and its attributes' names are in lower case, without a namespace."""

    tag: str
    line: int
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    children: list["Element"] = dataclasses.field(default_factory=list)
    text: str = ""

    def all(self, *tags: str) -> list["Element"]:
        """Return the elements at the end of a path of tags, each a child of the one before."""
        found = [self]
        for tag in tags:
            found = [child for parent in found for child in parent.children if child.tag == tag]
        return found

    def text_of(self, *tags: str) -> str:
        """Return the text of the first element at a path of tags, or "" if there is none."""
        return next((element.text for element in self.all(*tags)), "")

    def get(self, name: str) -> str:
        """Return an attribute's value, or "" if there is none."""
        return self.attributes.get(name, "").strip()


def read_xml(path: Path) -> Element:
    """Return a file's root element. Raise `InputError`, with the line, if it is not valid XML."""
    data = read_bytes(path, MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    body = data.lstrip()  # XML allows no blank line before its declaration, but editors do
    skipped = data.count(b"\n", 0, len(data) - len(body))
    parser = expat.ParserCreate()
    stack: list[tuple[Element, list[str]]] = [(Element("", 0), [])]

    def start(tag: str, attributes: dict[str, str]) -> None:
        lowered = {name.lower(): value for name, value in attributes.items()}
        line = parser.CurrentLineNumber + skipped
        element = Element(tag.rpartition(":")[2].lower(), line, lowered)
        stack[-1][0].children.append(element)
        stack.append((element, []))

    def end(tag: str) -> None:
        element, texts = stack.pop()
        element.text = "".join(texts).strip()

    def refuse(*declaration: object) -> None:
        raise InputError(
            f"{path}, line {parser.CurrentLineNumber + skipped}: entities and other declarations "
            "are not read, as they can name other files or grow without limit. Remove <!DOCTYPE>."
        )

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda text: stack[-1][1].append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = parser.AttlistDeclHandler = refuse
    try:
        parser.Parse(body, True)
    except InputError:
        raise
    except expat.ExpatError as error:
        is_truncated = not body.rstrip(b"\0 \t\r\n").endswith(b">") or "no element" in str(error)
        fix = "Fix it there, or save it as UTF-8 if it is in another encoding."
        raise InputError(
            f"{path}, line {error.lineno + skipped}: not valid XML: "
            f"{expat.ErrorString(error.code)} (column {error.offset + 1}). "
            + ("It seems truncated; export or copy it again." if is_truncated else fix)
        ) from None
    except (ValueError, LookupError) as error:  # an encoding that expat lacks
        raise InputError(
            f"{path}, line {1 + skipped}: {first_line(error)}. Save it as UTF-8, and declare that."
        ) from None
    finally:  # the handlers refer to the parser, and the garbage collector may be paused
        parser.StartElementHandler = None
        parser.EntityDeclHandler = parser.SkippedEntityHandler = parser.AttlistDeclHandler = None
    return stack[0][0].children[0]
