"""EASY_DUMP_KEEP_STEPS: which value files belong to the newest steps, and which are to be dropped."""

from __future__ import annotations

from collections.abc import Iterator


class KeptSteps:
    def __init__(self) -> None:
        # The sizes of each step's files by name, the oldest step first.
        self._files: dict[int, dict[str, int]] = {}
        self.spared: set[int] = set()

    def reach(self, step: int, limit: int) -> Iterator[tuple[int, dict[str, int]]]:
        """Keep this step, and yield each that it pushes out, with its files."""
        if step in self._files:
            return
        self._files[step] = {}
        while len(self._files) > limit:
            oldest = next(iter(self._files))
            if (files := self._files.pop(oldest)) and oldest not in self.spared:
                yield oldest, files

    def add(self, step: int, name: str, size: int) -> None:
        files = self._files[step]
        files[name] = files.get(name, 0) + size
