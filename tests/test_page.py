import os
import shutil
from pathlib import Path

import pytest
import torch
from recording import cli, mlp, numbers, record, train

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.analysis.findings.charts import Charts, State
from easy_debug.analysis.findings.evidence import TypesDiffer
from easy_debug.analysis.findings.finding import Finding, Kind
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.options import Options
from easy_debug.report.report import Report
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

KEY = "</script><b>x</b>"
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))
    yield lambda: page.goto(Path("report.html").resolve().as_uri()) and page
    page.close()
    assert trouble == []


def job(faulty):
    def run(rank):
        model = mlp()
        model[1].register_forward_hook(lambda *seen: seen[2] * (1.1 if faulty and rank else 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer):
            train(model, optimizer)
            easy_dump({KEY: numbers(4) + faulty}, KEY)

    return run


def test_the_page_leads_with_the_finding_and_shows_its_tensor_on_a_click(visit):
    assert (
        cli("compare", record("a", job(True), 2), record("b", job(False), 2), "--html", "report.html").status == 1
    )
    page = visit()
    assert page.inner_text("h1") == "DIFFERENT output of 1 differs on rank 1 at step 0"
    assert page.locator(".tensor").count() == 0 and page.locator("#errors svg, #map svg").count() == 2
    assert (page.locator("#map rect.wrong").count(), page.locator("#map rect").count()) == (4, 6)
    page.click("#first")
    page.wait_for_selector(".tensor svg")
    assert page.locator(".tensor svg").count() == 2 and "model(batch(step))" in page.inner_text(".tensor pre")
    before = page.inner_text("#errors [aria-live]")
    page.press("#errors svg", "ArrowLeft")
    assert before.startswith("output of 1,") and page.inner_text("#errors [aria-live]").startswith("input of 1")
    assert KEY in page.inner_text("#later") and page.locator("#later b").count() == 0
    page.fill("#filter", "weigh")
    assert "weight" in page.inner_text("#tree") and "bias" not in page.inner_text("#tree")


def test_a_clean_run_has_a_page_in_light_and_dark(visit):
    report = ed.check(record("a", job(False), 2), html="report.html")
    page, colours = visit(), set()
    assert page.inner_text("h1").startswith("OK") and "<b>" not in report._repr_html_()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.eval_on_selector("body", "body => getComputedStyle(body).backgroundColor"))
    assert len(colours) == 2


def test_a_thousand_ranks_and_a_hundred_thousand_records_stay_small(visit):
    chart = Charts(list(range(1000)), 1024)
    outcome = Outcome(compared=100_000, charts=chart)
    ranking, long = Ranking(Options(), outcome), [TypesDiffer("x" * 5000, "")] * 4
    for number in range(100_000):
        chart.point(number // 100, f"model.layers.{number}.mlp", 1e-6 * (number % 7), 3e-5, number == 77_777)
        chart.name(Site(Role.OUTPUT, f"model.layers.{number}.mlp"), "", 1e-6)
        chart.mark(number // 100, [number % 1024], State.WRONG)
        ranking.add(
            Finding("value-mismatch", Kind.VALUE, Position.at(number), Site(Role.DUMP, "x" * 800), evidence=long)
        )
    ranking.settle({"value-mismatch": ()})
    Report(outcome).write_html("report.html")
    assert os.path.getsize("report.html") < 5e6
    assert visit().inner_text("#errors [aria-live]").startswith("model.layers.77777.mlp")
