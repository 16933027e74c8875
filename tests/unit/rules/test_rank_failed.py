from building import build, first

import easy_debug as ed


def job(failing):
    def script(process):
        process.call()
        process.fail("KeyError", "a.py:9") if process.rank in failing else process.kill()

    return script


def test_the_rank_that_raised_is_named_unless_all_did():
    report = ed.check(build("one", job({1}), world=3))
    assert (*first(report), report.first.source) == ("rank-failed", "exception", 0, [1], "a.py:9")
    assert ed.check(build("all", job({0, 1, 2}), world=3)).verdict == "inconclusive"
