"""What a merge makes of a writer's index, and of the copy that an earlier merge left."""

from __future__ import annotations

from easy_debug.base.selection import Selection, selects
from easy_debug.schema import codec
from easy_debug.store.runs.index import Index


def steps_to_take(steps: Selection | None, copy: Index | None) -> Selection | None:
    """To mend a damaged copy, the steps that it should have are taken again."""
    if steps is None or copy is None or not copy.is_damaged:
        return steps
    return Selection.of(_joined(copy.header.merged_steps, steps.text)) if copy.header.partial else None


def _joined(*texts: str | None) -> str:
    return ",".join(dict.fromkeys(part for text in texts if text for part in text.split(",")))


def _lines(index: Index, steps: Selection | None = None) -> tuple[dict[int, bytes], list[bytes], set[int]]:
    """Return the sound lines of these steps by their numbers, the damaged ones, and the numbers of the others."""
    taken, damaged, others = {}, [], set()
    for line in (text + b"\n" for text in index.body().split(b"\n")[:-1]):
        number, step = index.number_of(line), codec.step_of(line)
        if number is None:
            damaged.append(line)
        elif step is None or selects(steps, step):
            taken[number] = line
        else:
            others.add(number)
    return taken, damaged, others


def whole_copy(index: Index, run_id: str) -> bytes:
    return codec.rewrite_header(index.header_line, run_id=run_id) + index.body()


def union(index: Index, copy: Index | None, steps: Selection | None, run_id: str) -> bytes:
    """Return the new copy. What the source has lost, and the old copy does not supply, still shows in it."""
    is_complete = index.ended and not (index.is_damaged or index.header.partial)
    if steps is None and (copy is None or is_complete or _extends(index, copy)):
        return whole_copy(index, run_id)
    taken, damaged, others = _lines(index, steps)
    lines = (_lines(copy)[0] if copy else {}) | taken
    body = [lines[number] for number in sorted(lines)]
    is_whole = len(lines) > max([index.last_seq, *lines]) and len(lines) >= len(taken) + len(damaged)
    body += [] if is_whole else damaged
    parts = [each.header for each in (index, copy) if each and each.header.partial]
    if is_whole or (steps is None and not parts):
        header = codec.rewrite_header(
            index.header_line, run_id=run_id, partial=None, merged_steps=None, lines=None
        )
        return header + b"".join(body)
    lost = index.lost_lines
    if not index.header.partial:
        lost = sum(number not in lines and number not in others for number in range(index.last_seq + 1))
    merged_steps = _joined(*(part.merged_steps for part in parts), steps.text if steps else None) or None
    header = codec.rewrite_header(
        index.header_line, run_id=run_id, partial=True, merged_steps=merged_steps, lines=len(lines) + lost
    )
    return header + b"".join(body)


def _extends(index: Index, copy: Index) -> bool:
    return index.body().startswith(copy.body())
