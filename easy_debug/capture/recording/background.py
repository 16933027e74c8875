"""The thread that finishes and writes records while the job goes on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from easy_debug.base.interruptions import pass_on_interruption

# The job waits when so many tasks do.
_MOST_TASKS = 4
Task = Callable[[], object]


class Background:
    """Does tasks in order. What one raises, as under EASY_DUMP_STRICT, is raised in the job at its next call."""

    def __init__(self) -> None:
        self._tasks: queue.Queue[Task | None] = queue.Queue()
        self._progress = threading.Condition()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return not self._tasks.unfinished_tasks

    @property
    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def wait_for_room(self) -> None:
        if self._tasks.unfinished_tasks > _MOST_TASKS:
            with self._progress:
                self._progress.wait_for(lambda: self._tasks.unfinished_tasks <= _MOST_TASKS)
        self._pass_on_error()

    def submit(self, task: Task) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="easy-debug-writer", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # None starts while the interpreter ends.
                pass_on_interruption(error)
                task()
                return
            self._thread = thread
        self._tasks.put(task)

    def drain(self) -> None:
        if not self.is_idle:
            self._tasks.join()
        self._pass_on_error()

    def stop(self) -> None:
        """End the thread, until the next task. One that is inside torch when the interpreter ends aborts the process."""
        if self._thread is not None and not self.is_this_thread:
            self._tasks.put(None)
            self._thread.join()
            self._thread = None

    def _pass_on_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self) -> None:
        while self._do(self._tasks.get()):
            pass

    def _do(self, task: Task | None) -> bool:
        try:
            if task is not None:
                task()
        except Exception as error:
            self._error = self._error or error
        finally:
            self._tasks.task_done()
            with self._progress:
                self._progress.notify_all()
        return task is not None
