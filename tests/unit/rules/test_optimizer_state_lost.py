import copy

from training import Loop, assert_passes, said

import easy_debug as ed


class Reloaded(Loop):
    steps = 4

    def before(self, step):
        if step == self.saved_at:
            self.saved = copy.deepcopy(self.optimizer.state_dict())
        if step == 3:
            self.optimizer.load_state_dict(self.saved)


def test_a_state_that_is_empty_again_or_older_is_suspected():
    for saved_at, words in ((0, "is empty again"), (1, "went back")):
        report = Reloaded(saved_at=saved_at).check()
        assert said(report) == [("suspicion", "optimizer-state-lost", "0.weight", 3)] and words in str(report)
    assert_passes(Reloaded(saved_at=3).check(), "optimizer-state-lost")


def test_a_resumed_job_with_no_state_is_suspected():
    class Resumed(Loop):
        def before(self, step):
            ed.set_step(self.first + step)

    assert said(Resumed(first=500).check()) == [("suspicion", "optimizer-state-lost", "0.weight", 500)]
    assert_passes(Resumed(first=1).check(), "optimizer-state-lost")
