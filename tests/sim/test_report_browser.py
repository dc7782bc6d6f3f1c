import os
import shutil

import pytest
from support.results import HOSTILE, incast, with_names

from softub.sim._reports import write_report

BROWSER = os.environ.get("SOFTUB_TEST_BROWSER")


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs a browser; `make test-browser` runs it")
def test_the_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    program = shutil.which(BROWSER)
    assert program, f"{BROWSER} is not installed"
    report = tmp_path / "report.html"
    write_report(with_names(incast(), HOSTILE), report)

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):
        page = browser.new_page(offline=True)
        complaints, requests = [], []
        for event in ["console", "pageerror", "dialog"]:
            page.on(event, lambda complaint: complaints.append(complaint))
        page.on("request", lambda request: requests.append(request.url))

        backgrounds = set()
        for width, scheme in [(1200, "light"), (360, "dark")]:
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.goto(report.as_uri())

            charts = page.locator("svg.chart").all()
            assert len(charts) == 6
            for chart in charts:
                frame = chart.bounding_box()
                drawn = chart.locator("svg").first.bounding_box()
                assert frame["width"] > 200
                assert frame["height"] > 100
                assert 0 < drawn["width"] <= frame["width"] + 20
                assert drawn["height"] > frame["height"] / 2
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

        assert len(backgrounds) == 2
        assert page.title().startswith(HOSTILE)
        for place in ["h1", "#bottleneck", ".warnings li", ".notes li", "td span.quiet"]:
            assert HOSTILE in page.locator(place).first.inner_text()
        assert page.locator("script, img").count() == 0
        assert complaints == []
        assert set(requests) == {report.as_uri()}
