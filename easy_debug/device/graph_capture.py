"""While any thread captures a CUDA graph, a query or a wait from any other breaks the capture."""

from __future__ import annotations

import os
import threading


class GraphCaptures:
    """In `with captures as may_ask:`, no capture begins. `may_ask` is False if one is under way."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._graphs: set[int] = set()

    def begin(self, graph: object, *args: object, **kwargs: object) -> None:
        with self._lock:
            self._graphs.add(id(graph))

    def end(self, graph: object, *args: object, **kwargs: object) -> None:
        self._graphs.discard(id(graph))

    def forget(self) -> None:
        """For when nothing tells of their ends any more."""
        self._graphs.clear()

    @property
    def is_under_way(self) -> bool:
        return bool(self._graphs)

    def __enter__(self) -> bool:
        self._lock.acquire()
        return not self._graphs

    def __exit__(self, *error: object) -> None:
        self._lock.release()


captures = GraphCaptures()
os.register_at_fork(after_in_child=captures.reset)
