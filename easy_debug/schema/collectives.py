"""The lines of the log of collectives."""

from __future__ import annotations

from enum import Enum

from msgspec import Struct

from easy_debug.base.text import tensor_type


class Call(Struct, kw_only=True, omit_defaults=True, gc=False):
    """Written before a collective, a send or a receive is launched."""

    op: str
    group: str
    members: str
    # Counts the calls of its group; for a send or a receive, those with its peer and tag.
    number: int
    # Counts the calls of its process.
    id: int = -1
    step: int
    time: float = -1.0
    source: str | None = None
    # The user's innermost frames, and the part of torch that made the call for them.
    stack: tuple[str, ...] = ()
    by: str | None = None
    # The module for which that part of torch made it.
    module: str | None = None
    # Of the tensors whose types must be equal on all members.
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    reduce: str | None = None
    root: int | None = None
    # A receive from any rank has a tag and no peer. Where the backend ignores tags, it is 0.
    peer: int | None = None
    tag: int | None = None
    # It waits in a device's stream, so the rank has arrived only once it has started.
    queued: bool = False
    # It is coalesced with its neighbours into one kernel, and starts and ends with them.
    batched: bool = False

    @property
    def is_point_to_point(self) -> bool:
        return self.tag is not None

    @property
    def is_send(self) -> bool:
        return self.op == "send"

    def describe(self, source: str | None = None) -> str:
        """Return the call as messages name it, at its own line or at the given one."""
        types = [tensor_type(dtype, shape) for dtype, shape in zip(self.dtypes, self.shapes)]
        words = [self.op, ", ".join(types if len(types) <= 2 else [*types[:2], "..."]), self.reduce]
        if self.is_point_to_point:
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            words.append(f"{'to' if self.is_send else 'from'} {peer}")
        elif self.root is not None:
            words.append(f"with root {self.root}")
        module = self.module is not None and f"for {self.module or 'the model'}"
        words += [self.by and f"by {self.by}", module or None, f"at {source or self.source}"]
        return " ".join(filter(None, words))


class Ending(str, Enum):
    DONE = "done"
    FAILED = "failed"
    # The backend does not say when it completes.
    UNSEEN = "unseen"
    # A queued call timed out, or its communicator broke.
    ABORTED = "aborted"


class Started(Struct):
    """The device has come to a queued call. One that ends before the next look has no such line."""

    id: int


class Ended(Struct):
    id: int
    how: Ending
    waited: float | None = None


class Waiting(Struct):
    """Written each time that the wait for the oldest pending call, or for a queued one that runs, has doubled."""

    id: int
    waited: float
    time: float


class Stalled(Struct):
    """The line at which the process stands still, and its text."""

    source: str
    code: str | None = None


LogLine = Call | Started | Ended | Waiting | Stalled
