import json

import pytest

from detkit.cli import main
from tests.coco_files import annotation, content, write

HOSTILE = "<script>document.title='run'<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    entries = [annotation(0), annotation(2, 2, 2), annotation(3, 3)]
    data = content(entries, images=3, names=[HOSTILE, "</title></svg>&amp;"], prefix=HOSTILE)
    labels = write(root / "data/labels.json", data, root / "data")
    results = [{**entry, "category_id": 1, "score": 0.9} for entry in entries]
    (root / "results.json").write_text(json.dumps(results))
    assert main(["check_data", f"data.root={labels}", f"output_dir={root / 'check'}"]) == 0
    words = [f"predictions={root / 'results.json'}", f"data.val.annotations={labels}"]
    assert main(["eval", *words, f"output_dir={root / 'eval'}"]) == 0
    return {name: root / name / "report.html" for name in ("check", "eval")}


@pytest.mark.parametrize("name", ["check", "eval"])
def test_users_text_is_escaped(pages, name):
    text = pages[name].read_text("utf-8")
    assert "&lt;script&gt;" in text and "<script" not in text and "<img src=x" not in text


@pytest.mark.parametrize("name", ["check", "eval"])
def test_in_a_browser(pages, browser, name):
    page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(pages[name].as_uri())
    assert events == [pages[name].as_uri()]
    assert HOSTILE in page.inner_text("#classes") and page.locator("script").count() == 0
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 2 and set(widths) == {640}
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    if name == "eval":
        assert page.locator("#confusion tr").nth(2).locator("td").all_inner_texts()[1:] == [
            "1",
            "",
            "",
        ]
    else:
        page.click("details.repair summary")
        assert page.get_by_text("annotation id 0").is_visible()
