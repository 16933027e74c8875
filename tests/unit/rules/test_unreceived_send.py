from building import build, first, is_quiet

import easy_debug as ed


def job(receives):
    def script(process):
        for _ in range(receives if process.rank else 2):
            process.call("recv" if process.rank else "send", peer=1 - process.rank, tag=0)

    return script


def test_a_send_too_many_names_both_ends():
    report = ed.check(build("faulty", job(receives=1), world=2))
    assert first(report) == ("unreceived-send", "send", 0, [0, 1])
    assert report.first.headline == "rank 1 never receives the send of rank 0 at step 0"
    assert is_quiet(ed.check(build("correct", job(receives=2), world=2)))
