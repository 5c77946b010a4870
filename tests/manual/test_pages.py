"""The docs' links and keys, the generated pages, and the docstrings of the public API."""

import re

import pytest
from write_references import api_reference, missing_docs, public_modules, public_names

import detkit
from detkit import ops
from detkit.cli.help import key_reference
from detkit.config import schema
from tests.manual.snippets import PAGES
from tests.runs import ROOT


@pytest.fixture(scope="module")
def modules():
    return public_modules()


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text("utf-8") == key_reference(), "run `make docs`"


def test_the_api_reference_is_current(modules):
    assert (ROOT / "docs/api.md").read_text("utf-8") == api_reference(modules), "run `make docs`"


def test_the_api_reference_covers_every_public_name(modules):
    expected = {f"{own.__name__}.{name}" for own in (detkit, ops) for name in own.__all__}
    assert {name for module in modules for name in public_names(module)} == expected


def test_every_public_name_documents_its_arguments_and_result(modules):
    names = [item for module in modules for item in public_names(module).items()]
    missing = [line for name, definition in names for line in missing_docs(name, definition)]
    assert not missing, "\n".join(missing)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (link, anchor)
    sections = "|".join({key.partition(".")[0] for key in schema.keys() if "." in key})
    for key in re.findall(rf"(?<![\w./-])((?:{sections})(?:\.\w+)+)=", text):
        assert key in schema.keys(), key


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
