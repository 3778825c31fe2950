"""Opens a report in headless Chromium, with no network."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

NARROW, WIDE = 390, 1280
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_DRAWN = "() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.trace'))"
_FITS = "() => document.documentElement.scrollWidth <= document.documentElement.clientWidth"


@contextmanager
def opened(path, width=WIDE, **options):
    """The page, once its charts are drawn. Leaving it asserts that it fetched nothing and logged no error."""
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "Chromium is missing. `make test` installs it, or set CHROMIUM."
    address, problems = Path(path).resolve().as_uri(), []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=_FLAGS) as browser:
        page = browser.new_page(
            viewport={"width": width, "height": 900},
            offline=True,
            permissions=["clipboard-read", "clipboard-write"],
            **options,
        )
        page.on("request", lambda request: request.url == address or problems.append(f"fetched {request.url}"))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.goto(address)
        assert problems == []
        _wait(page, _DRAWN, "A chart is empty.")
        yield page
        assert problems == []


def _wait(page, condition, complaint):
    """Playwright's own wait_for_function needs eval, which the page's security policy forbids."""
    for _ in range(300):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(100)
    raise AssertionError(complaint)


def check_report(path) -> None:
    with opened(path) as page:
        if page.locator("#trials tbody tr").count():
            assert page.locator(".chart").count(), "A study with trials has at least a timeline."
            _check_sorting(page)
        for command in page.locator(".command").all():
            command.get_by_role("button").click()
            expect(command.get_by_role("button")).to_have_text("Copied")
            assert page.evaluate("navigator.clipboard.readText()") == command.locator("pre").text_content()
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        page.set_viewport_size({"width": NARROW, "height": 900})
        _wait(page, _FITS, f"The page is wider than {NARROW} px.")


def _check_sorting(page):
    heading = page.locator("#trials th", has=page.get_by_text(re.compile(r"^(Tokens|Inputs).s$")))
    column = heading.evaluate("heading => heading.cellIndex") + 1
    cells = page.locator(f"#trials tbody td:nth-child({column})")
    for descending in (False, True):
        heading.get_by_role("button").click()
        shown = [text.replace(",", "") for text in cells.all_text_contents()]
        numbers = [float(text) for text in shown if text[0].isdigit()]
        assert numbers == sorted(numbers, reverse=descending)
        assert all(text[0].isdigit() for text in shown[: len(numbers)]), "Empty cells go last."


def screenshot(path, out, width=WIDE, full_page=True) -> None:
    with opened(path, width) as page:
        page.screenshot(path=out, full_page=full_page)
