"""Small texts between ranks, through the group's store: on any backend, and never an endless wait."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from easy_debug import config
from easy_debug.base.selection import name_ranks
from easy_debug.ranks.identity import process_group_module
from easy_debug.ranks.job import job

# The store refuses values much above this.
_PIECE = 4 << 20


def _patience(group: Any) -> float:
    if seconds := config.settings().wait_seconds:
        return seconds
    with contextlib.suppress(Exception):
        # A little less than the group's own, so that our error, which names the rank, comes first.
        return min(
            config.USUAL_WAIT, 0.8 * group._get_backend(group._device_types[0]).options._timeout.total_seconds()
        )
    return config.USUAL_WAIT


def _until(condition: Callable[[], bool], deadline: float) -> bool:
    pause = 0.0005
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True


class _Round:
    def __init__(self, dist: Any, group: Any, helper: str):
        self.store = dist.distributed_c10d._get_process_group_store(group)
        self.ranks, self.me, self.helper = dist.get_process_group_ranks(group), dist.get_rank(), helper
        # Counted in the store, so that the count lives exactly as long as the group does.
        self.stem = f"easy_debug/{helper}/{self.store.add(f'easy_debug/{helper}/rounds/{self.me}', 1)}"
        self.seconds = _patience(group)
        self.absent = [rank for rank in self.ranks if rank != self.me]

    def put(self, name: Any, value: Any) -> None:
        text = json.dumps(value)
        starts = range(_PIECE, len(text), _PIECE)
        for number, start in enumerate(starts):
            self.store.set(f"{self.stem}/{name}/{number}", text[start : start + _PIECE])
        self.store.set(f"{self.stem}/{name}", f"{len(starts)} {text[:_PIECE]}")

    def get(self, name: Any) -> Any:
        more, _, first = self.store.get(f"{self.stem}/{name}").partition(b" ")
        return json.loads(first + b"".join(self.store.get(f"{self.stem}/{name}/{n}") for n in range(int(more))))

    def has(self, name: Any) -> bool:
        return self.store.check([f"{self.stem}/{name}"])

    def all_here(self) -> bool:
        self.absent = [rank for rank in self.absent if not self.has(rank)]
        return not self.absent

    def error(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"{self.helper}: {name_ranks(self.absent)} never entered it ({how}). Every rank of the group must call "
            "it; if one is only slow, raise EASY_DUMP_WAIT_SECONDS."
        )

    def lead(self, decide: Callable[[dict[int, Any]], Any]) -> Any:
        if not _until(self.all_here, time.monotonic() + self.seconds):
            self.put("answer", {"absent": self.absent})
            self._see_off()
            raise self.error(f"waited {self.seconds:g} s")
        answer = decide({rank: self.get(rank) for rank in self.ranks})
        self.put("answer", {"value": answer})
        if self._see_off():
            for name in (*self.ranks, "answer", "left"):
                self.store.delete_key(f"{self.stem}/{name}")
        return answer

    def _see_off(self) -> bool:
        """This process may host the store, so it must outlast the others' reading."""
        others = len(self.ranks) - 1 - len(self.absent)
        return _until(lambda: self.store.add(f"{self.stem}/left", 0) >= others, time.monotonic() + 10)

    def follow(self) -> Any:
        start = time.monotonic()
        while not _until(lambda: self.has("answer"), time.monotonic() + 0.5):
            if not self.all_here() and time.monotonic() > start + self.seconds + 1:
                raise self.error(f"waited {self.seconds:g} s")
            if time.monotonic() > start + 3 * self.seconds + 10:
                self.absent = self.ranks[:1]
                raise self.error("it stopped answering")
        answer = self.get("answer")
        self.store.add(f"{self.stem}/left", 1)
        if "absent" in answer:
            self.absent = answer["absent"]
            raise self.error(f"waited {self.seconds:g} s")
        return answer["value"]


def exchange(helper: str, group: Any, mine: Any, decide: Callable[[dict[int, Any]], Any]) -> Any:
    """Run `decide` on the group's first rank, with every rank's value. All ranks get its result."""
    dist = process_group_module()
    if dist is None:
        return decide({job.who().rank: json.loads(json.dumps(mine))})
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        return None
    round_ = _Round(dist, group, helper)
    try:
        round_.put(round_.me, mine)
        return round_.lead(decide) if round_.me == round_.ranks[0] else round_.follow()
    except dist.DistError as error:
        raise round_.error("the store's host has gone") from error
