"""What the names in a run's folder show of the files that are not there."""

from __future__ import annotations

from collections.abc import Collection

from easy_debug.schema.file_names import (
    DUMP_FILE,
    MERGING_PREFIX,
    RANK_PREFIX,
    WRITERS_FILE,
    index_name,
)


def is_ours(name: str) -> bool:
    """Whether a writer or a merge gives such a name to a file."""
    base = name.rpartition("/")[2]
    return bool(base.startswith(MERGING_PREFIX) or WRITERS_FILE.fullmatch(base) or DUMP_FILE.fullmatch(base))


def losses(path: str, names: Collection[str], indexes: Collection[str]) -> dict[str, str]:
    """Return a message for each index that should be there and is not, and for a merge that did not finish."""
    if any(name.startswith(MERGING_PREFIX) for name in names):
        return {MERGING_PREFIX: f"the merge into {path} did not finish. Run it again, or wait for it to end."}
    known, indexed = set(indexes), {name.rpartition("/")[0] for name in indexes}
    lost = {}
    for name in names:
        folder, slash, base = name.rpartition("/")
        if (folder and not folder.startswith(RANK_PREFIX)) or "/" in folder:
            continue
        if match := WRITERS_FILE.fullmatch(base):
            index = folder + slash + index_name(match[1])
        # Other tools name their dumps as we do, so these show a loss only where other ranks have an index.
        elif indexed and folder and folder not in indexed and DUMP_FILE.fullmatch(base):
            index = folder + slash + index_name("*")
        else:
            continue
        if index not in known:
            lost[index] = f"{path}/{index} is missing, though files of it are there. Copy or merge the run again."
    return lost
