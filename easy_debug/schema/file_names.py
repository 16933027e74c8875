"""The names of a run's files."""

from __future__ import annotations

import re

# The groups are the run's folder, the rank's folder and the writer.
INDEX_NAME = re.compile(r"(?:(.*?)/)??(rank_\d+/)?index-(\w+)\.jsonl", re.DOTALL)
SIDE_FILE = re.compile(r"(rank_\d+/)?(collectives-\w+-\d+\.jsonl|stacks-\w+\.txt)")
RANK_PREFIX, INDEX_SUFFIX = "rank_", ".jsonl"
TEMPORARY = ".tmp"


def index_name(writer: str) -> str:
    return f"index-{writer}.jsonl"


def rank_folder(rank: int) -> str:
    return f"rank_{rank:05d}"


def log_name(writer: str, segment: int | str) -> str:
    return f"collectives-{writer}-{segment}.jsonl"


def stacks_name(writer: str) -> str:
    return f"stacks-{writer}.txt"


def pack_name(writer: str, step: int) -> str:
    return f"step_{step:06d}_{writer}.bin"


def dump_name(step: int, label: str, uuid: int, suffix: str) -> str:
    return f"step_{step:06d}_func_{label}_uuid_{uuid:06x}{suffix}"
