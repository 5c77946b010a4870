import re

import pytest

from detkit.cli.help import key_reference
from detkit.config import schema
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text("utf-8") == key_reference(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    sections = "|".join({key.partition(".")[0] for key in schema.keys() if "." in key})
    for key in re.findall(rf"(?<![\w./-])((?:{sections})(?:\.\w+)+)=", text):
        assert key in schema.keys(), key


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
