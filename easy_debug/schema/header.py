"""The first line of an index: who wrote it, and how."""

from __future__ import annotations

from msgspec import Struct, field, structs

FORMAT = "easy-debug"
VERSION = 2


class NumericSettings(Struct, frozen=True, omit_defaults=True):
    """The settings of torch that change numbers. None where torch had not been imported."""

    tf32: bool | None = None
    deterministic: bool | None = None
    default_dtype: str | None = None
    autocast: str | None = None
    # What float32 products on the CPU are computed in, where that is less than float32.
    cpu_matmul: str | None = None
    cudnn: bool | None = None
    cudnn_tf32: bool | None = None
    cudnn_benchmark: bool | None = None
    cudnn_deterministic: bool | None = None

    def hidden_dtype(self, on_device: bool, uses_cudnn: bool) -> str | None:
        """Return what float32 products are computed in, where that is less than float32."""
        if not on_device:
            return self.cpu_matmul
        return "tf32" if self.tf32 or (uses_cudnn and self.cudnn_tf32) else None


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
    # If so: those steps, and how many lines should follow, which their numbers no longer tell.
    merged_steps: str | None = None
    lines: int | None = None
