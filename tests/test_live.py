import collections
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from launching import SCRIPTS, finished, python, script, started, until
from recording import cli, numbers, recording

import easy_debug as ed
from easy_debug import easy_dump


def test_a_live_run_grows_and_ranges_need_no_values():
    with recording("run") as folder:
        easy_dump(numbers(3), "x", 0)
        run = ed.open_run(folder)
        for step in range(1, 30):
            easy_dump(numbers(3, seed=step), "x", step)
        assert len(run.records()) == 1 and run.update() == 29
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda step: run.records()[step].load().equal(numbers(3, seed=step)), range(30)))
    for path in folder.glob("*.pt"):
        path.unlink()
    assert [record.step for record in run.records()[10:13]] == [10, 11, 12] and run.records()[-1].shape == (3,)
    assert "30 records" in cli("ls", folder).out and "<pre>" in run._repr_html_()


def test_eight_threads_write_while_another_process_reads_and_each_record_is_seen_once():
    job = """
        from concurrent.futures import ThreadPoolExecutor
        from easy_debug import easy_dump

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda thread: [easy_dump(n, [thread, n], n // 100) for n in range(1250)], range(8)))
    """
    seen, looks = collections.Counter(), 0
    with started(script(job), EASY_DUMP_RUN_ID="run") as process:
        until(
            lambda: (
                os.path.isdir("logs/default/run")
                and any(name.startswith("index") for name in os.listdir("logs/default/run"))
            )
        )
        run, alive = ed.open_run("logs/default/run"), True
        while alive:
            alive = process.poll() is None
            run.update()
            new = run.records()[seen.total() :]
            assert all(record.load() == int(record.name.split("/")[1]) for record in new[-3:])
            seen.update(record.name for record in new)
            looks += bool(new)
        finished(process)
    assert len(seen) == seen.total() == 10_000 and looks > 1


def test_ls_follows_a_job_until_it_ends():
    with recording("run") as folder:
        easy_dump(1, "early")
        with started("-m", "easy_debug", "ls", folder, "--follow") as process:
            until(lambda: "early" in process.stdout.readline())
            easy_dump(1, "late", 7)
            ed.reset_run_id()
            assert "step 7  rank 0  late" in process.stdout.read() and process.wait(60) == 0


def test_no_kill_of_a_writer_or_a_merge_loses_a_record_or_shows_half_of_one():
    counts = json.loads(python(SCRIPTS / "kills.py").stdout)
    assert counts["writers killed"] == counts["merges killed"] == 110 and counts["records"] > 200
    shutil.rmtree("logs")
