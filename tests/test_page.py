import math
import os
import time
from pathlib import Path

import large_runs
import numpy as np
import pytest
import torch
from browsing import Reader, chromium
from building import build, values
from launching import script, started, torchrun, until
from recording import cli, mlp, numbers, record, train
from torch import nn
from training import Loop

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.report.page import render
from easy_debug.schema.layouts import Replicated, Shard

MARKUP = "</script><b>x</b>"
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started_browser:
        yield started_browser


@pytest.fixture
def read(browser):
    readers = []

    def open_page(*arguments, **options):
        readers.append(Reader(browser, *arguments, **options))
        return readers[-1]

    yield open_page
    for reader in readers:
        reader.page.close()
        assert reader.trouble == []


def job(faulty):
    def run(rank):
        model = mlp()
        model[1].register_forward_hook(lambda *seen: seen[2] * (1.1 if faulty and rank else 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer):
            train(model, optimizer)

    return run


@pytest.fixture
def runs():
    return record("a", job(True), 2), record("b", job(False), 2)


@pytest.fixture
def report(runs):
    return ed.compare_runs(*runs)


FIRST = "output of 1 differs on rank 1 at step 0"


def test_the_first_finding_is_open_with_all_that_is_known_of_it(read, report):
    reader = read(report)
    facts = reader.facts
    assert reader.text("h1") == f"DIFFERENT {FIRST}" and reader.title == FIRST
    assert facts.pop("Source").endswith("loss = model(batch(step)).square().mean()")
    assert facts == {
        "Name": "1",
        "Phase": "output",
        "Step": "0",
        "Ranks": "1, of 0-1",
        "Shape": "float32[6, 16]",
        "Relative error": "0.1",
        "Tolerance": "3e-5",
    }
    assert "is made of: own arithmetic" in reader.text("#panel") and "The value of rank 1" in reader.text(".heat")


def test_a_point_a_cell_and_a_row_of_the_tree_each_open_their_tensor(read, report):
    reader = read(report)
    chart = reader.page.locator("#errors .u-over")
    chart.click(position={"x": 2, "y": chart.bounding_box()["height"] - 1})
    assert reader.title == "param 0.weight at step 0" and "equal" in reader.text("#panel .badge")
    reader.click_cell("#map", 1, 0)
    assert reader.title == FIRST
    reader.click_cell("#map", 1, 1)
    assert reader.title == "param 0.weight differs on rank 1 at step 1"
    reader.click_cell("#map", 0, 1)
    assert reader.title == "Step 1"
    reader.page.click("#tree a[href='#name=1']")
    assert reader.title == "1"
    reader.page.click("#panel .by-step p a")
    assert reader.title == FIRST


def test_producers_lead_upstream_from_a_consequence_to_the_cause(read, report):
    reader = read(report, "#name=0.weight&phase=param&step=1")
    assert "later difference" in reader.text("#panel .badge")
    walked = [reader.title]
    while (upstream := reader.page.locator("#producers li:has(.sign.wrong, .sign.cause) a")).count():
        upstream.last.click()
        walked.append(reader.title)
    assert walked[-1] == FIRST and len(walked) > 2 and "cause" in reader.text("#panel .badge")
    assert reader.text("#producers li") == "= input of 1 > 0"
    assert reader.colour_of_cell("#map", 1, 0) != reader.colour_of_cell("#map", 1, 1)


@pytest.mark.parametrize("detailed", [[], ["--detailed"]])
def test_every_later_difference_is_listed_and_opens(read, runs, report, detailed):
    assert cli("compare", *runs, "--html", "report.html", *detailed).status == 1
    reader, later = read(), report.to_json()["differences"] - 1
    links = reader.page.locator("#later li a")
    assert links.count() == later > 30 and reader.text("#later h2") == f"Later differences ({later})"
    links.last.click()
    assert reader.title == links.last.inner_text() and FIRST in reader.text("#panel")


def test_a_module_is_found_with_what_became_of_it_in_each_step_and_phase(read, report):
    reader = read(report)
    reader.page.fill("#filter", "2")
    rows = {(step, phase): rest for step, phase, *rest in reader.rows("#match")}
    assert rows["0", "param weight"][:2] == ["= equal", "0"]
    assert rows["0", "input > 0"] == ["△ later difference", "0.1", "3e-5"]
    assert rows["1", "param weight"][0] == "△ later difference"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("0.weight ", "0.weight"),
        ("  GRAD of 0.weight", "0.weight"),
        ("output of 1", "1"),
        ("input of 2 > 0", "2"),
        ("the model", "the model"),
        (FIRST, "1"),
        ("grad of 0.w...ht", "0.weight"),
    ],
)
def test_a_name_is_found_as_it_is_printed(read, report, typed, name):
    reader = read(report)
    reader.page.fill("#filter", typed)
    assert reader.text("#match h3") == name
    reader.press("Enter")
    assert reader.title == name
    reader.page.fill("#filter", "no such layer")
    assert reader.text("#tree") == "No name matches."


def test_the_address_holds_the_selection(read, report):
    reader = read(report)
    reader.page.locator("#later li a").nth(1).click()
    finding, address = reader.title, reader.page.url
    reader.page.click("#producers a")
    producer = reader.title
    assert address.endswith("#finding=3") and "phase=" in reader.page.url
    reader.page.reload()
    assert reader.title == producer != finding
    reader.page.go_back()
    until(lambda: reader.title == finding)
    assert read(fragment=address[address.index("#") :]).title == finding
    for unknown in ("#finding=999", "#name=1&phase=output&step=9", "#step=x", "#name=%E0%A4%A", "#finding=length"):
        assert read(fragment=unknown).title == "Nothing on this page has this address"


def spreading(process):
    """Rank 2 is given an infinity at step 1. It reaches rank 0 in the gradient, rank 1 a step later, and never rank 3."""
    rank, step, broken = process.rank, process.step, np.full(4, np.nan, np.float32)
    process.record(
        "param", "w", broken if rank < 3 and step > 1 else values(4), source="a.py:1", layout=Shard(dim=0)
    )
    process.record("output", "layer", values(4) * (np.inf if (rank, step) == (2, 1) else 1), source="a.py:2")
    process.record(
        "grad", "w", broken if rank in (0, 2) and step else values(4), source="a.py:3", layout=Shard(dim=0)
    )


def test_each_rank_is_shown_where_and_when_it_caught_an_infinity(read):
    reader = read(ed.check(build("run", spreading, world=4, steps=4)))
    assert reader.rows("#caught") == [
        ["2", "1", "◆ output of layer", "a.py:2"],
        ["0", "1", "✕ grad of w", "a.py:3"],
        ["1", "2", "✕ param w", "a.py:1"],
    ]
    assert "Nothing that was read of rank 3 holds one" in reader.text("#caught")
    assert reader.read_cell("#map", 1, 1).endswith("nothing found")
    assert reader.read_cell("#map", 1, 3) == "step 3, rank 1: param w at step 3: NaN or infinity"
    assert reader.colour_of_cell("#map", 1, 3) != reader.colour_of_cell("#map", 3, 3)


def test_a_value_of_some_ranks_leads_to_that_of_the_others(read):
    reader = read(ed.check(build("run", spreading, world=4, steps=4)), "#name=w&phase=grad&step=1")
    assert reader.facts["Ranks"] == "2" and reader.text("#other-ranks li") == "✕ rank 0: NaN or infinity"
    reader.page.click("#other-ranks a")
    assert reader.facts["Ranks"] == "0"


def test_replicas_or_runs_that_agree_on_a_nan_are_not_called_equal(read):
    class Overflows(Loop):
        world, level = 2, "tensor"

        def batch(self, step, micro=0):
            return numbers(6, 8) * (math.inf if step == 1 else 1)

    a, b = Overflows().record(), Overflows().record()
    for report in (ed.check(a), ed.compare_runs(a, b)):
        reader = read(report, "#name=0.weight")
        results = {(step, phase): result for step, phase, result, *_ in reader.rows("#panel")}
        assert (results["0", "param"], results["2", "param"]) == ("= equal", "✕ NaN or infinity")


def compare_files(source, baseline):
    torch.save({"w": source}, "new.pt")
    torch.save({"w": baseline}, "old.pt")
    return cli("compare", "new.pt", "old.pt", "--html", "report.html")


def test_a_nan_is_told_apart_from_an_error_and_has_no_figure(read):
    source, baseline = numbers(4, 6), numbers(4, 6)
    source[1, 2], source[3, 5] = math.nan, baseline[3, 5] + 0.25
    compare_files(source, baseline)
    reader = read()
    assert reader.facts["Relative error"] == "not finite" and "off by 0 0.25" in reader.text(".heat")
    assert reader.read_cell(".heat", 1, 2) == "[1, 2]: one side has a NaN or an infinity"
    assert reader.read_cell(".heat", 3, 5) == "[3, 5]: off by up to 0.25"
    assert len({reader.colour_of_cell(".heat", *cell) for cell in ((1, 2), (3, 5), (0, 0))}) == 3


def test_two_files_are_named_with_their_own_values_however_large(read):
    source, baseline = torch.ones(4, 6), torch.ones(4, 6)
    source[2, 3] = 5e6 + 1
    assert "in new.pt against old.pt" in compare_files(source, baseline).out
    reader = read()
    assert reader.text("#sides").startswith("Source new.pt Baseline old.pt")
    assert reader.text(".worst") == "The element at [2, 3] 5e+06 new.pt (source) 1 old.pt (baseline)"
    assert reader.facts["Relative error"] == "1e6" and reader.read_cell(".heat", 2, 3).endswith("up to 5e6")
    assert "infinite" not in reader.text("main")


@pytest.mark.parametrize(("dim", "borders"), [(0, 1), (1, 2), (2, 1)])
def test_a_heat_map_has_axes_and_the_borders_of_shards(read, dim, borders):
    whole = numbers(2, 8, 6)
    sharded = record(
        "a", lambda rank: easy_dump(whole.chunk(2, dim)[rank] * (1 + rank), "x", layout=f"shard:{dim}"), 2
    )
    reader = read(ed.compare_runs(sharded, record("b", lambda rank: easy_dump(whole, "x"))))
    assert reader.page.locator(".heat .border").count() == borders
    assert reader.text(".heat .columns") == "0 1 2 3 4 5" and reader.text(".heat .rows").startswith("0, 0 0, 2")
    assert reader.read_cell(".heat", 0, 0) == "[0, 0, 0]: equal"
    assert reader.read_cell(".heat", 15, 5).startswith("[1, 7, 5]: off by")


def test_the_filters_stand_beside_the_verdict(read, runs):
    cli(
        "compare", *runs, "--include", "^0$", "--steps", "0", "--ignore", "value-mismatch", "--html", "report.html"
    )
    reader = read(fragment="#name=0&phase=grad_output&step=0")
    assert reader.text("h1").startswith("CLOSE") and "--include '^0$'" in reader.text("h1 #filters")
    assert reader.facts["Note"] == "--ignore silenced a finding of value-mismatch"


def test_what_could_not_be_judged_is_not_shown_as_agreeing(read):
    a = record("a", lambda rank: easy_dump(numbers(9), "x"), level="stats")
    b = record("b", lambda rank: easy_dump(numbers(9) + 2e-7, "x"), level="stats")
    reader = read(ed.compare_runs(a, b), "#name=x&phase=dump&step=0")
    assert reader.text("#panel .badge") == "? not judged" and "statistics alone" in reader.facts["Note"]
    assert "not judged" in reader.read_cell("#map", 0, 0) and "statistics alone" in reader.text("#unjudged")


def two_dumps(rank):
    for step in range(2):
        easy_dump(numbers(900), "x", training_step=step)
        easy_dump(numbers(900, seed=1), "y", training_step=step)


def flip_a_value(run):
    file = (
        next(run.glob("rank_00001/step_000001_func_y*"), None) or sorted(run.glob("rank_00001/step_000001*"))[-1]
    )
    file.write_bytes(file.read_bytes().replace(numbers(900, seed=1).numpy().tobytes()[:8], bytes(8)))
    os.utime(file, (time.time() + 60,) * 2)


def flip_a_line(run):
    index = next(run.glob("rank_00001/index-*"))
    head, _, tail = index.read_bytes().rpartition(b'"name":"y"')
    index.write_bytes(head + b'"name":"z"' + tail)


@pytest.mark.parametrize("damage", [flip_a_value, flip_a_line])
def test_what_is_damaged_is_not_shown_as_sound(read, damage):
    a, b = record("a", two_dumps, 2), record("b", two_dumps, 2)
    damage(a)
    for report in (ed.check(a), ed.compare_runs(a, b), ed.compare_runs(b, a)):
        reader = read(report, "#name=y")
        assert report.verdict == "inconclusive" and "not judged" in reader.read_cell("#map", 1, 1)
        results = [result for step, _, result, *_ in reader.rows("#panel") if step == "1"]
        assert damage is flip_a_line or results == ["? not judged"]


@pytest.mark.filterwarnings("ignore:easy_debug")
def test_what_was_not_recorded_is_not_shown_as_equal(read):
    a, b = (record(name, lambda rank: [easy_dump(iter([1]), "x"), easy_dump(1, "y")], 2) for name in "ab")
    for report in (ed.check(a), ed.compare_runs(a, b)):
        reader = read(report, "#name=x")
        assert "not judged" in reader.read_cell("#map", 0, 0) and "equal" not in reader.text("#panel")


@pytest.mark.parametrize("fault", ["never agrees", "stops recording"])
def test_a_fault_that_lasts_does_not_look_healed(read, fault):
    def step(process):
        process.record("dump", "sound", values(4))
        if fault == "never agrees" or process.rank < 2 or not process.step:
            process.record("dump", "x", values(4, seed=int(process.rank == 2 and fault == "never agrees")))

    reader = read(ed.check(build("run", step, world=3, steps=4)))
    assert reader.read_cell("#map", 2, 3).endswith("later finding") and reader.read_cell("#map", 0, 3).endswith(
        "nothing found"
    )


def test_a_rank_with_a_nan_only_in_an_input_is_not_said_to_be_spared(read):
    def step(process):
        process.record("output", "a", values(4) * (1 if process.rank else np.nan))
        process.record("input", "b", values(4) * (np.nan if process.rank < 2 else 1))

    reader = read(ed.check(build("run", step, world=3)))
    assert [row[0] for row in reader.rows("#caught")] == ["0", "1"] and "of rank 2 holds" in reader.text("#caught")


HANGS = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()

def load_batch():
    time.sleep(300)

if dist.get_rank() == 1:
    load_batch()
dist.all_reduce(torch.ones(3))
"""


def test_a_hang_marks_the_absent_rank_with_its_line_and_stacks_are_the_jobs_own(read):
    folder = Path("easy_debug", "a_folder_with_a_long_name" * 8)
    folder.mkdir(parents=True)
    with started(
        *torchrun(2), "-m", "easy_debug", "run", script(HANGS, folder / "job.py"), EASY_DUMP_STALL_SECONDS=3
    ):
        until(lambda: sum(b"stalled" in log.read_bytes() for log in Path().rglob("collectives-*")) == 2)
        until(lambda: b"time.sleep" in b"".join(log.read_bytes() for log in Path().rglob("collectives-*")))
        time.sleep(3)
        reader = read(ed.check("logs/default"), width=683)
    assert reader.text(".at-fault").startswith(
        "◆ rank 1: never arrived; last stood still here job.py:7 time.sleep(300)"
    )
    assert reader.text(".rank:not(.at-fault) h3") == "rank 0: waiting"
    for summary in reader.page.locator(".rank summary").all():
        summary.click()
    frames = [frame.rpartition("/")[2] for frame in reader.page.locator(".at-fault .stack div").all_inner_texts()]
    assert frames == ["job.py:7 in load_batch", "job.py:10 in <module>"]
    assert "capture/" not in reader.text("#collectives") and reader.overflow == 0


SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("main *")]
    .filter((node) => node.offsetWidth && [...node.childNodes].some((child) => child.nodeType === 3))
    .map((node) => parseFloat(getComputedStyle(node).fontSize)))"""


def test_a_narrow_window_is_readable_and_the_keyboard_reaches_everything(read, report):
    reader = read(report, width=683)
    assert reader.page.evaluate(SMALLEST_TEXT) >= 12 and reader.overflow == 0
    # The chart is drawn at its size, and not scaled down to it.
    assert reader.page.eval_on_selector("#errors canvas", "canvas => canvas.width === canvas.clientWidth")
    reader.tab_to("#errors .plot")
    reader.press("ArrowLeft", "Enter")
    assert reader.title == "input of 1 > 0 at step 0"
    assert 0 < reader.page.locator("#panel").bounding_box()["y"] < 500
    reader.press("Escape")
    reader.tab_to("#map .cells", most=2)
    reader.press("ArrowDown", "ArrowRight", "Enter")
    assert reader.title == "param 0.weight differs on rank 1 at step 1"
    reader.press("Escape")
    reader.tab_to("#tree a[href='#name=2']")
    reader.press("Enter")
    assert reader.title == "2" and reader.overflow == 0


class Measured(Loop):
    """Keeps what a job would log."""

    steps = 20

    def make_optimizer(self):
        self.logged = {"loss": [], "gradient": [], "rate": [], "update": []}
        return torch.optim.Adam(self.model.parameters())

    def backward(self, step):
        losses = [self.loss(step, micro) / 2 for micro in range(2)]
        for loss in losses:
            loss.backward()
        self.logged["loss"].append(sum(losses).item())

    def update(self, step):
        self.optimizer.param_groups[0]["lr"] = rate = 0.001 * (step + 1)
        before = nn.utils.parameters_to_vector(self.weights).detach()
        self.optimizer.step()
        moved = nn.utils.parameters_to_vector(self.weights).detach() - before
        self.logged["rate"].append(rate)
        self.logged["update"].append((moved.norm() / before.norm()).item())
        self.logged["gradient"].append(math.hypot(*(weight.grad.norm() for weight in self.weights)))


@pytest.mark.parametrize("level", ["tensor", "auto"])
def test_the_curves_are_what_the_job_would_log(read, level):
    loop = Measured(level=level)
    reader = read(loop.check())
    for what, logged in loop.logged.items():
        tolerance = 0.5 if (what, level) == ("update", "auto") else 1e-3
        assert list(map(float, reader.curve(f"#{what}"))) == pytest.approx(logged, rel=tolerance), what
    reader.press("Enter")
    assert reader.title == "Step 19" and reader.facts["Learning rate"] == "0.02"


@pytest.mark.parametrize("layout", [Shard(dim=0), None])
def test_the_norm_of_the_gradient_adds_shards_and_counts_replicas_once(read, layout):
    def step(process):
        own = np.full(1, 3.0 + process.rank if layout else 5.0, np.float32)
        process.record("grad", "w", own, optimizer=0, layout=layout)

    assert read(ed.check(build("run", step, world=2, steps=2))).curve("#gradient") == ["5", "5"]


def test_the_norm_of_the_gradient_is_one_ranks_where_replicas_differ(read):
    def step(process):
        for name, sizes in {"a": (3, 1), "b": (4, 4.5)}.items():
            process.record("grad", name, np.full(1, sizes[process.rank], np.float32), optimizer=0)

    assert read(ed.check(build("run", step, world=2, steps=2))).curve("#gradient") == ["5", "5"]


def test_a_gradient_that_no_optimizer_holds_is_on_the_map_and_not_in_the_norm(read):
    class HalfHeld(Loop):
        steps, level, norms = 12, "auto", []

        def make_optimizer(self):
            return torch.optim.Adam(self.weights[2:])

        def between(self, step):
            self.norms.append(math.hypot(*(weight.grad.norm() for weight in self.weights[2:])))

    reader = read(HalfHeld().check())
    assert list(map(float, reader.curve("#gradient"))) == pytest.approx(HalfHeld.norms, rel=1e-3)
    reader.page.select_option("#layers select", "gradients")
    reader.page.fill("#layers input", "0.bias")
    assert "its median" in reader.read_cell("#layers", 0, 0)
    assert reader.text("#tree a[href='#name=0.bias']") == "! bias"


def test_a_gradient_that_only_another_ranks_optimizer_holds_is_in_the_norm(read):
    class Divided(Measured):
        steps, world, level = 6, 2, "auto"

        def make_optimizer(self):
            super().make_optimizer()
            return torch.optim.Adam(self.weights[self.rank :: 2], 0.0)

        def batch(self, step, micro=0):
            return numbers(6, 8, seed=10 * step + micro)

        def update(self, step):
            self.logged["gradient"].append(math.hypot(*(weight.grad.norm() for weight in self.weights)))
            self.optimizer.step()

        def clear(self, step):
            self.model.zero_grad()

    loop = Divided()
    drawn = read(loop.check()).curve("#gradient")
    assert list(map(float, drawn)) == pytest.approx(loop.logged["gradient"], rel=1e-3)


def test_a_parameter_that_joins_the_optimizer_is_in_the_norm_from_then_on(read):
    class Joined(Loop):
        steps, level, norms = 8, "auto", []

        def build(self):
            return nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)))

        def make_optimizer(self):
            return torch.optim.Adam(self.weights[:70])

        def before(self, step):
            if step == 4:
                self.optimizer.add_param_group({"params": self.weights[70:]})

        def between(self, step):
            held = self.weights[: 70 if step < 4 else None]
            self.norms.append(math.hypot(*(weight.grad.norm() for weight in held)))

        def clear(self, step):
            self.model.zero_grad()

    drawn = read(Joined().check()).curve("#gradient")
    assert list(map(float, drawn)) == pytest.approx(Joined.norms, rel=1e-3)


def test_the_rate_is_drawn_for_both_ends_where_ranks_differ(read):
    class Lowered(Loop):
        steps, world = 2, 3

        def before(self, step):
            self.optimizer.param_groups[0]["lr"] = 0.001 if (step, self.rank) == (1, 1) else 0.01

    assert read(Lowered().check()).curve("#rate") == [
        "0.01 (group 0)",
        "0.01 (group 0), 0.001 (group 0, the lowest of the ranks)",
    ]


class Eventful(Loop):
    steps, level = 40, "auto"

    def build(self):
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))

    def batch(self, step, micro=0):
        return super().batch(step) * (100 if step == 15 else 1)

    def before(self, step):
        if step == 25:
            self.model[0].bias.data.fill_(-50)


def test_a_spike_and_a_dead_layer_are_plain_on_the_map_of_layers(read):
    reader = read(Eventful().check())
    reader.page.select_option("#layers select", "outputs")
    assert reader.read_cell("#layers", 1, 30) == "1, step 30: zero or constant"
    usual, spike = (
        float(reader.read_cell("#layers", 1, step).split("is ")[1].partition("×")[0]) for step in (10, 15)
    )
    assert 0.5 < usual < 2 and spike > 50
    assert len({reader.colour_of_cell("#layers", 1, step) for step in (10, 15, 30)}) == 3
    assert reader.text("#loss .readout").startswith("step 15:") and reader.page.locator("#layers .mark").count()
    reader.click_cell("#layers", 1, 10)
    assert reader.title == "1" and "Root mean square: output of 1" in reader.text("#panel")


def test_a_law_is_marked_at_each_step_that_breaks_it_and_the_checks_are_listed(read):
    report = Loop(steps=4, clear=lambda step: None).check()
    reader = read(report)
    assert reader.text("h1").startswith("FAULT") and reader.read_cell("#map", 0, 0).endswith("nothing found")
    assert reader.read_cell("#map", 0, 3).endswith("later finding")
    assert [code for code, _ in reader.rows("#checks .failed")] == ["stale-gradient"]
    assert ["spike", "too few steps"] in reader.rows("#checks .skipped")


def test_each_parameter_that_breaks_a_law_is_marked_and_not_only_the_first(read):
    reader = read(Loop(clear=lambda step: None).check(), "#name=0.bias&phase=grad&step=1")
    assert reader.facts["Note"] == "stale-gradient again, as in grad of 0.weight at step 1"
    reader.page.fill("#filter", "0.bias")
    assert [(step, result) for step, _, result in reader.rows("#match")] == [
        ("1", "△ later finding"),
        ("2", "△ later finding"),
    ]


def test_a_check_does_not_call_a_name_equal_for_the_part_of_it_that_has_replicas(read):
    def step(process):
        process.record("param", "w", values(4, seed=process.rank), layout=Shard(dim=0))
        process.record("optimizer_state", "w", np.ones((), np.float32), layout=Replicated())

    run = build("run", step, world=2)
    assert read(ed.check(run)).text("#tree a[href='#name=w']") == "○ w"
    assert read(ed.compare_ranks(run)).text("#tree a[href='#name=w']") == "= w"


def test_verify_shows_each_modules_own_error(read):
    def faulty(rank):
        job(True)(1)

    reader = read(ed.verify(record("a", faulty), mlp()))
    first, second, *_ = reader.rows("#modules")
    assert reader.text("#errors h2") == "Each module's own error" and first[:3] == [
        "1",
        "◆ output at step 0",
        "0.1",
    ]
    assert "the job" in reader.text(".worst") and "the reference" in reader.text(".worst")
    reader.page.fill("#filter", "output of 2")
    assert {result for _, phase, result, *_ in reader.rows("#match") if phase == "output"} == {
        "≈ within tolerance"
    }


def test_users_text_stays_text(read):
    a = record("a", lambda rank: easy_dump({MARKUP: numbers(4)}, MARKUP))
    b = record("<b>", lambda rank: easy_dump({MARKUP: numbers(4) + 1}, MARKUP))
    report = ed.compare_runs(a, b)
    reader = read(report)
    reader.page.click("#panel dd a")
    assert reader.title == f"{MARKUP}.{MARKUP}" and reader.page.locator("b").count() == 0
    assert "<b>" not in Path("report.html").read_text() + report._repr_html_()


def test_the_page_works_in_a_notebooks_frame(browser, report):
    page = browser.new_page()
    page.set_content(report._repr_html_())
    page.click("summary")
    frame = page.frame_locator("iframe")
    frame.locator("#later li a").first.click()
    assert frame.locator("#panel h2").inner_text().startswith("input of 2")
    page.close()


def test_a_clean_run_is_painted_again_when_the_scheme_changes(read):
    reader = read(Loop().check())
    light = reader.colour_of_cell("#map", 0, 0)
    reader.page.emulate_media(color_scheme="dark")
    until(lambda: reader.colour_of_cell("#map", 0, 0) != light, seconds=20)
    assert reader.text("h1") == "OK no fault found" and reader.page.locator(".sign.cause").count() == 0


def test_the_page_carries_the_licence_of_its_library_and_the_text_for_no_script(report):
    report.write_html("report.html")
    page = Path("report.html").read_text()
    assert "Copyright (c) 2022 Leon Sorokin" in page and f"<noscript><pre>DIFFERENT  {FIRST}" in page
    assert "loss = model(batch(step))" in page.partition("</noscript>")[0]


def test_a_page_without_room_for_all_values_says_so_and_keeps_the_way_upstream(read, report, monkeypatch):
    report.write_html("whole.html")
    whole = Path("whole.html").read_text().partition('id="data">')[2].index("<")
    monkeypatch.setattr(render, "_MOST_VALUES", 8)
    reader = read(report)
    assert "has no room for" in reader.text("#names") and reader.text("#producers li") == "= input of 1 > 0"
    monkeypatch.setattr(render, "_MOST_BYTES", whole // 2)
    assert "no room for 20 more values" in read(report).text("#names")


def is_small():
    return os.path.getsize("report.html") < 5e6


def test_a_thousand_ranks(read):
    reader = read(large_runs.many_ranks())
    reader.page.click("#map .mark")
    assert reader.title == "layers.1 differs on rank 777 at step 2" and is_small()
    assert reader.text("#map .readout").startswith("step 2, ranks 768-783")


def test_ten_thousand_steps(read):
    reader = read(large_runs.many_steps())
    assert reader.text("#loss .readout").startswith("step 7777:") and is_small()
    reader.page.fill("#layers input", "2")
    reader.page.focus("#loss .plot")
    reader.press("End", "Enter")
    assert reader.title == "Step 9999" and float(reader.facts["Loss"]) < 0.1


def test_twenty_thousand_modules(read):
    reader = read(large_runs.many_modules())
    assert reader.title == "output of 77.experts.7 differs at step 0" and is_small()
    reader.page.fill("#filter", "output of 12.experts.198")
    assert [phase for _, phase, *_ in reader.rows("#match")] == ["param weight", "input > 0", "output"]


def test_a_click_in_a_narrow_window_leaves_what_was_clicked_in_sight(read, report):
    reader = read(report, width=683)
    reader.page.eval_on_selector("#map", "node => node.scrollIntoView()")
    before = reader.page.locator("#map").bounding_box()["y"]
    reader.click_cell("#map", 1, 1)
    assert reader.page.locator("#map").bounding_box()["y"] == pytest.approx(before, abs=2)
    reader.press("Escape")
    assert reader.page.locator("#map").bounding_box()["y"] == pytest.approx(before, abs=2)


def test_dragging_zooms_all_curves_and_selects_nothing(read):
    reader = read(Measured().check())
    box, mouse = reader.page.locator("#loss .u-over").bounding_box(), reader.page.mouse
    mouse.move(box["x"] + 10, box["y"] + 20)
    mouse.down()
    mouse.move(box["x"] + 90, box["y"] + 20, steps=4)
    mouse.up()
    reader.page.click("#rate button")
    reader.page.wait_for_selector("#loss button", state="hidden")
    assert "#" not in reader.page.url
