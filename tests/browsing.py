"""Opens a report in Chromium, and points at its charts as a person would."""

import contextlib
import shutil
from pathlib import Path

import pytest


@contextlib.contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


class Reader:
    """`trouble` has each error, each message and each request for another file."""

    def __init__(self, browser, report=None, fragment="", width=1400, scheme="light", path="report.html"):
        if report is not None:
            report.write_html(path)
        self.page, self.trouble = (
            browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme),
            [],
        )
        self.page.on("console", lambda message: self.trouble.append(message.text))
        self.page.on("pageerror", lambda error: self.trouble.append(error.stack))
        self.page.on("request", lambda request: request.url.endswith(path) or self.trouble.append(request.url))
        self.page.goto(Path(path).resolve().as_uri() + fragment)
        self.page.wait_for_selector("h1", timeout=60_000)

    def text(self, selector):
        return " ".join(self.page.inner_text(selector).split())

    @property
    def title(self):
        return self.text("#panel h2")

    @property
    def facts(self):
        terms, values = (self.page.locator(f"#panel > div > dl > {tag}").all_inner_texts() for tag in ("dt", "dd"))
        return {term: " ".join(value.split()) for term, value in zip(terms, values)}

    def rows(self, selector):
        rows = self.page.locator(f"{selector} tbody tr").all_inner_texts()
        return [[cell.strip() for cell in row.split("\t")] for row in rows]

    def _place(self, view, row, column):
        cells = self.page.locator(f"{view} .cells")
        rows, columns = cells.locator("canvas").evaluate("canvas => [canvas.height, canvas.width]")
        box = cells.bounding_box()
        return cells, {"x": box["width"] * (column + 0.5) / columns, "y": box["height"] * (row + 0.5) / rows}

    def click_cell(self, view, row, column):
        cells, position = self._place(view, row, column)
        cells.click(position=position)

    def read_cell(self, view, row, column):
        cells, position = self._place(view, row, column)
        cells.hover(position=position)
        return self.text(f"{view} .readout")

    def colour_of_cell(self, view, row, column):
        # Chromium warns of a canvas that is read often, so each reading has a copy.
        read = """(canvas, [y, x]) => {
            const copy = new OffscreenCanvas(1, 1).getContext("2d");
            copy.drawImage(canvas, -x, -y);
            return String(copy.getImageData(0, 0, 1, 1).data);
        }"""
        return self.page.locator(f"{view} canvas").first.evaluate(read, [row, column])

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tab_to(self, selector, most=120):
        for _ in range(most):
            if self.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            self.press("Tab")
        raise AssertionError(f"Tab never reaches {selector}")

    def curve(self, view):
        """Return what the readout says at each step."""
        self.page.focus(f"{view} .plot")
        self.press("Home")
        said = [self.text(f"{view} .readout")]
        while self.press("ArrowRight") or (now := self.text(f"{view} .readout")) != said[-1]:
            said.append(now)
        return [line.partition(": ")[2] for line in said]

    @property
    def overflow(self):
        return self.page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
