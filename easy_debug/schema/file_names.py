"""The names of a run's files."""

from __future__ import annotations

import re

# The groups are the run's folder, the rank's folder and the writer.
INDEX_NAME = re.compile(r"(?:(.*?)/)??(rank_\d+/)?index-(\w+)\.jsonl", re.DOTALL)
SIDE_FILE = re.compile(r"(rank_\d+/)?(collectives-\w+-\d+\.jsonl|stacks-\w+\.txt)")
RANK_PREFIX, INDEX_SUFFIX = "rank_", ".jsonl"
TEMPORARY = ".tmp"
# The files that bear their writer's id, and those of dumps, which do not.
WRITERS_FILE = re.compile(r"(?:step_-?\d+_|collectives-|detail-|stacks-)([0-9a-f]{12})(?:\.bin|-\d+\.jsonl|\.txt)")
DUMP_FILE = re.compile(r"step_-?\d{5,}_func_.*_uuid_[0-9a-f]{6}\.\w+", re.DOTALL)
# With a writer's id, it lies in a run's folder while a merge has not brought all of that writer's files.
MERGING_PREFIX = ".merging-"


def index_name(writer: str) -> str:
    return f"index-{writer}.jsonl"


def rank_folder(rank: int) -> str:
    return f"rank_{rank:05d}"


def log_name(writer: str, segment: int | str) -> str:
    return f"collectives-{writer}-{segment}.jsonl"


def detail_name(writer: str, number: int) -> str:
    return f"detail-{writer}-{number}.jsonl"


def stacks_name(writer: str) -> str:
    return f"stacks-{writer}.txt"


def pack_name(writer: str, step: int) -> str:
    return f"step_{step:06d}_{writer}.bin"


def dump_name(step: int, label: str, uuid: int, suffix: str) -> str:
    return f"step_{step:06d}_func_{label}_uuid_{uuid:06x}{suffix}"
