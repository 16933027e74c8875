from recording import where

import easy_debug as ed

JOB = "with_lightning.py"


def test_its_launcher_trains_the_same_when_recorded_and_compares_with_one_device(jobs):
    assert jobs.recorded("two", [], JOB, 2) == jobs.plain([], JOB, 2)
    run, report = ed.open_run("logs/two"), ed.check("logs/two")
    assert run.ranks == [0, 1] and report.verdict == "identical" and report.warnings == [], report
    # The sanity validation is no step, and each step has two micro-batches.
    calls = [(found.step, found.line.get("eval", False)) for found in run.records("", rank=1, phase="input")]
    assert calls == [(0, True)] * 2 + [(step, False) for step in (0, 0, 1, 1, 2, 2)] + [(3, True)] * 2
    assert run.records("last.bias", phase="grad")[0].source.startswith(JOB)
    assert [found.step for found in run.records("last.bias", phase="result")] == [2, 2]

    jobs.recorded("one", [], JOB, 1)
    report = ed.compare_runs("logs/two", "logs/one")
    assert report.verdict == "close" and report.compared > 100, report

    report = jobs.verified("two", [], JOB, 1)
    assert report["verdict"] == "close" and report["compared"] > 100, report
    assert report["warnings"] == ["skipped the model: its own code in an evaluation, which may log or save"]


def test_devices_that_read_the_same_data_are_named(jobs):
    jobs.recorded("run", [], JOB, 2, "same-data")
    assert where(ed.check("logs/run")) == ("duplicate", "", "0.0", 0, [0, 1])


def test_fabric_trains_the_same_when_recorded_and_compares_with_one_device(jobs):
    assert jobs.recorded("two", [], "with_fabric.py", 2) == jobs.plain([], "with_fabric.py", 2)
    jobs.recorded("one", [], "with_fabric.py", 1)
    assert ed.open_run("logs/two").ranks == [0, 1] and ed.check("logs/two").verdict == "identical"
    report = ed.compare_runs("logs/two", "logs/one")
    assert report.ok and report.compared > 50, report
