"""The lines of an index that are not records."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field

from easy_debug.schema.header import NumericSettings
from easy_debug.schema.layouts import Axis
from easy_debug.schema.roles import Role


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    # The writer sets both.
    seq: int = -1
    time: float = 0.0


class SourceText(Event, tag="source"):
    source: str
    path: str
    code: str
    variant: int = 0


class ModelFacts(Event, tag="watch"):
    """What a watcher has found out so far. A later event adds to an earlier one."""

    # The ranks of this rank's group along each axis.
    groups: dict[Axis, str] = field(default_factory=dict)
    stage: int | None = None
    # The other names of each tied parameter.
    aliases: dict[str, list[str]] = field(default_factory=dict)
    # The device of the generator that the model draws from.
    draws: str | None = None
    # The ranks that the watcher was meant for, if not all.
    ranks: str | None = None
    # The data-parallel group again. Runs without `groups` have only this.
    data: str | None = None
    # The roles that were asked for.
    phases: list[str] = field(default_factory=list)
    # The modules inside which calls may not be seen, and those whose own calls may not.
    hidden: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    # Whether the job spreads nothing but its data, so that all ranks hold the same models.
    data_only: bool | None = None
    # The framework's own number for our step 0.
    step_offset: int | None = None
    # Whether gradients are compressed on their way to the other ranks, by more than rounding.
    approximates: bool = False
    # Whether a model has convolutions or recurrent layers. cuDNN computes those in TF32 by default.
    uses_cudnn: bool = False
    # Whether it is recorded at level auto.
    auto: bool = False

    def __post_init__(self) -> None:
        if self.data is not None:
            self.groups.setdefault(Axis.DATA, self.data)
        self.data = self.groups.get(Axis.DATA)

    def updated(self, later: ModelFacts) -> ModelFacts:
        return ModelFacts(
            groups=self.groups | later.groups,
            stage=self.stage if later.stage is None else later.stage,
            aliases=later.aliases or self.aliases,
            draws=later.draws or self.draws,
            ranks=later.ranks or self.ranks,
            phases=sorted({*self.phases, *later.phases}),
            hidden=list(dict.fromkeys([*self.hidden, *later.hidden])),
            unseen=list(dict.fromkeys([*self.unseen, *later.unseen])),
            data_only=self.data_only if later.data_only is None else later.data_only,
            step_offset=self.step_offset if later.step_offset is None else later.step_offset,
            approximates=self.approximates or later.approximates,
            uses_cudnn=self.uses_cudnn or later.uses_cudnn,
            auto=self.auto or later.auto,
        )


class OptimizerFacts(Event, tag="optimizer"):
    """Which of a model's parameters an optimizer holds, from a step on."""

    step: int
    # Counts the optimizers of the process in this run, in the order in which they first stepped.
    number: int
    type: str
    # The prefix of the model, and for each of the optimizer's groups the names of its parameters there.
    model: str
    groups: list[list[str]]
    # Of each group, the settings that are no numbers, such as `amsgrad`.
    flags: list[dict[str, Any]]
    # Which of torch's SGD, Adam and AdamW makes the update, and whether a subclass or a hook may add to that.
    formula: str | None = None
    extended: bool = False
    # The shapes of its parameters that no watched model has, and that have no gradient.
    idle: list[tuple[int, ...]] = field(default_factory=list)


class SettingsInForce(Event, tag="settings"):
    number: int
    settings: NumericSettings


class Environment(Event, tag="environment"):
    """How the process was started. A later one adds the packages that were imported since."""

    packages: dict[str, str] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


class LossScale(Event, tag="scaler"):
    step: int
    scale: float | None


class SkippedStep(Event, tag="skipped"):
    step: int


class WorldSize(Event, tag="world"):
    world_size: int | None


class RunJoined(Event, tag="joined"):
    """The indexes whose headers have the `former` id, which one host chose, belong to the run `run_id`."""

    former: str
    run_id: str


class FiltersChanged(Event, tag="filters"):
    ranks: str | None = None
    steps: str | None = None
    include: str | None = None
    exclude: str | None = None


class Note(Event, tag="note"):
    """A warning for whoever reads the run."""

    text: str


class Unrecorded(Event, tag="unrecorded"):
    """Something that should be in the run and is not, such as a model that could not be watched."""

    what: str
    cause: str
    # The first and the last step that lack it. None if all do.
    steps: tuple[int, int] | None = None
    # Whether an adapter failed, so that the run may be wrong about names, layouts and groups.
    by_adapter: bool = False


class CollectivesLogged(Event, tag="collectives"):
    """A log of collectives lies beside the index."""

    # Whether its first segment was made before this line. If not, a process that made no call has none.
    created: bool = False


class ValuesDropped(Event, tag="dropped"):
    """The step's values up to this line were deleted on purpose."""

    step: int


class Column(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor whose size the `norms` records have. Its type and its line are those of the first time."""

    role: Role = field(name="phase")
    name: str
    path: str
    dtype: str
    shape: tuple[int, ...]
    source: str | None = None
    source_variant: int = 0
    is_eval: bool = field(default=False, name="eval")
    modal: bool = False
    eval_mode: bool = False
    # Whether the model returns it to the job, to be trained on. Then an infinite size is no mask.
    is_result: bool = field(default=False, name="result")

    @property
    def may_be_masked(self) -> bool:
        """A norm does not tell the sign of an infinity, and masked scores do no harm by themselves."""
        return self.role in (Role.OUTPUT, Role.PARAM) and not self.is_result


class Columns(Event, tag="columns"):
    """These follow the columns of the earlier events."""

    columns: list[Column]


class Thinned(Event, tag="thinned"):
    """A file of records was deleted on purpose."""

    file: str


class StepKept(Event, tag="kept"):
    """The step's weights, inputs and generators were written whole, since it went wrong."""

    step: int
    # The phases of this process that were not finite in it.
    not_finite: list[Role] = field(default_factory=list)
    # Whether some of the weights are only on other ranks.
    is_part: bool = field(default=False, name="part")
    has_infinite_loss: bool = field(default=False, name="infinite_loss")


class End(Event, tag="end"):
    step: int | None = None
    exception: str | None = None
    source: str | None = None
    traceback: str | None = None
    # The number and the size of the last segment of the log of collectives. The writer sets it.
    log: tuple[int, int] | None = None


class UnknownEvent(Event, tag=""):
    """Stands for an event of a later release."""
