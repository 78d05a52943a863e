"""The HTML report, as Chromium displays it."""

import importlib.util
import os
import shutil

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result
from purejaxdqn import report

SPECIAL_NAMES = [
    "<script>document.title = 'ran'</script>",
    '"><img src=missing.png>&amp;{{ 7 * 7 }}',
    "_$x^$ 学习 " + "long" * 30,
]
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    paths = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    executable = next(paths, None)
    if not (executable and importlib.util.find_spec("playwright")):
        abort = pytest.fail if os.environ.get("PUREJAXDQN_REQUIRE_BROWSER") else pytest.skip
        abort("needs Playwright, and Chromium or Chrome on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)
        yield browser.new_page(offline=True)


def test_report_is_self_contained_responsive_and_escaped(page, tmp_path):
    runs = {
        name: make_synthetic_result(np.linspace(9, 500 - 100 * index, 8), total_steps=20_000)
        for index, name in enumerate(SPECIAL_NAMES)
    }
    report_url = report(runs, out=tmp_path / "report.html").as_uri()
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    # The console reports anything that the content security policy blocks.
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(report_url)

    assert [url for url in requests if not url.startswith("data:")] == [report_url]
    assert errors == []
    assert page.locator("script").count() == 0
    assert page.locator("dt").all_inner_texts() == SPECIAL_NAMES
    assert set(SPECIAL_NAMES) < set(page.locator("td").all_inner_texts())
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        sizes = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.width, i.height])")
        assert len(sizes) == 6
        assert (np.array(sizes) > [300, 300, 100]).all()
