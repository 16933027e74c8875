"""The first line of an index: who wrote it, and how."""

from __future__ import annotations

from msgspec import Struct, field, structs

FORMAT = "easy-debug"
VERSION = 1


class NumericSettings(Struct, frozen=True, omit_defaults=True):
    """The settings of torch that change numbers. None where torch had not been imported."""

    tf32: bool | None = None
    deterministic: bool | None = None
    default_dtype: str | None = None


class RecordingFilters(Struct, frozen=True, omit_defaults=True):
    """Each is the text of the EASY_DUMP_ variable of its name."""

    ranks: str | None = None
    steps: str | None = None
    include: str | None = None
    exclude: str | None = None

    def given(self) -> dict[str, str]:
        return {name: text for name, text in structs.asdict(self).items() if text}


class Header(Struct, kw_only=True, omit_defaults=True):
    # The writer sets these four.
    format: str = ""
    version: int = 0
    writer: str = ""
    started: float = 0.0

    run_id: str
    rank: int
    world_size: int | None
    # Set in a DataLoader worker, or another child of the rank's own process.
    worker: str | None = None
    host: str | None = None
    pid: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: NumericSettings = NumericSettings()
    filters: RecordingFilters = RecordingFilters()
    # Whether a merge took only some of its steps.
    partial: bool = False

    def numerics(self) -> dict[str, str]:
        """Return what is known of the things that may make two runs compute differently."""
        known = structs.asdict(self.settings) | {"torch": self.versions.get("torch")}
        return {name: str(value) for name, value in known.items() if value is not None}
