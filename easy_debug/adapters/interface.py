"""What an adapter may say about its framework. It overrides only what applies."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from types import FrameType

    from torch import Tensor
    from torch.nn import Module

    from easy_debug.schema.layouts import Axis, FlatShard, Layout

    # A parameter, or the module and the key under which the model has it.
    Which: TypeAlias = Tensor | tuple[Module, str]


class Held(NamedTuple):
    """This rank's part of a parameter, gradient or buffer, under the model's own name."""

    name: str
    tensor: Tensor
    # Where the tensor itself does not tell.
    layout: Layout | None = None
    # The parameter that a gradient belongs to, if the model holds it as one.
    parameter: Tensor | None = None


class Substitutes(NamedTuple):
    """Tensors that a framework keeps in the place of a module's parameters."""

    held: list[Held]
    # The parameters in the module tree that these stand for.
    replaced: list[Tensor]


class Stretch(NamedTuple):
    """Where an optimizer has a parameter, if it does not hold the parameter itself."""

    parameter: Which
    # What the optimizer holds. Its gradient and its moments are laid out as it is.
    holder: Tensor
    # For a flat holder: the elements that are this parameter's, and where they lie in the parameter.
    cut: slice | None = None
    layout: FlatShard | None = None
    # Whether the holder is a copy, and not the parameter's own memory.
    is_master: bool = True

    def held(self, name: str, tensor: Tensor) -> Held:
        return Held(name, tensor, self.layout, None if isinstance(self.parameter, tuple) else self.parameter)


class Sink(NamedTuple):
    """A tensor to which backward hands a parameter's gradient, if not to the parameter itself."""

    parameter: Which
    tensor: Tensor
    # For a flat tensor: the elements that are this parameter's, and its shape.
    cut: slice | None = None
    shape: tuple[int, ...] = ()


class Pass(NamedTuple):
    """What a framework knows of the call of a model that is now beginning."""

    # A call that only traces the model or learns its shapes. Nothing of it is recorded.
    is_rehearsal: bool = False
    stage: int | None = None
    micro_batch: int = 0
    pipeline_ranks: Sequence[int] = ()


class Job(Protocol):
    """What the runtime offers to `Adapter.attach`. It guards each callback, and undoes each patch."""

    @property
    def updates_seen(self) -> int:
        """How often an optimizer has begun to step."""

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., object] | None = None,
        after: Callable[..., object] | None = None,
        failed: Callable[..., object] | None = None,
    ) -> None:
        """Call these around a function or method, with its arguments. `after` gets the result first."""

    def when_imported(self, module: str, action: Callable[[Any], object]) -> None:
        """Call back with a Python module once the job has imported it."""

    def override(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Answer in a function's place."""

    def hide_during(self, module: str, name: str) -> None:
        """Take our hooks off all models while a function of that Python module runs."""

    def is_ours(self, hook: Any) -> bool: ...

    def model_called(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Tell of a call of the model that does not go through `model(...)`."""

    def model_returned(self, model: Module, output: Any) -> None:
        """The output is None if the call raised."""

    def generation_begins(self, model: Module) -> None:
        """Tell that the model's passes from here on are one call, which trains nothing."""

    def generation_ends(self, model: Module, tokens: Tensor | None) -> None: ...

    def compiling_begins(self) -> None:
        """Tell that this is the last moment to put hooks where a compiler will see them."""

    def step_is(self, count: int) -> None:
        """Tell the framework's own number for the present step. Only the first time counts."""

    def update_begins(self, optimizer: Any) -> None:
        """Tell that all steps of optimizers from here on are one step of this one. If there is none, it is skipped."""

    def update_ends(self, completed: bool = True) -> None: ...

    def before_update(self, optimizer: Any, skipped: bool = False) -> None:
        """Tell of a step that does not go through `optimizer.step()`. The gradients must be ready.

        `optimizer` is anything with `param_groups`. If it is no torch optimizer, `Adapter.optimizers` must name it.
        """

    def after_update(self, optimizer: Any) -> None: ...

    def loss_is_scaled(self, scale: Callable[[], float] | None = None) -> None:
        """Tell that gradients may overflow by design. `scale` is asked only if it will be recorded."""


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a framework's class without importing its module."""
    defined_in = sys.modules.get(module)
    return defined_in is not None and isinstance(value, getattr(defined_in, name))


class Adapter:
    """The file of an adapter is imported in every job, so it imports its framework only inside methods."""

    # The adapter is asked only once the job has imported this module.
    framework: str
    # The name under which pip knows it, if it is not torch.
    package: str = "torch"
    # The attribute under which the framework's wrapper holds the user's module.
    inner_attribute: str | None = None
    # The names of its tensor subclasses, which turn each op into ops on plain tensors.
    tensor_classes: tuple[str, ...] = ()
    # A collective that is called from a path with this in it is said to be made by `label`.
    source_folder: str | None = None
    label: str = ""
    # Python packages that hold no model's code, so that a record's source line is sought further out.
    plumbing: tuple[str, ...] = ()

    # Names

    def wrapped(self, module: Module) -> Module | None:
        """Return the module inside a wrapper that `inner_attribute` does not describe."""
        return None

    def enclosing(self, model: Module) -> Module | None:
        """Return a wrapper that was put around the model, and is calling it now."""
        return None

    def child_key(self, key: str, child: Module) -> str | None:
        """Return the key that a child has in the whole model, where a part of the model numbers it anew."""
        return None

    def tied_name(self, model: Module, parameter: Tensor) -> str | None:
        """Return the name of the parameter on another rank of which this one is a copy."""
        return None

    def calling_module(self, frame: FrameType) -> Module | None:
        """Return the module for which a frame in `source_folder` makes a collective."""
        return None

    def made_class(self, kind: type) -> bool:
        """Whether the framework made this subclass of the user's class."""
        return False

    def hides_inside(self, module: Module) -> bool:
        """Whether hooks on the modules inside this one would not run."""
        return False

    def refuses_hooks(self, module: Module) -> bool:
        return False

    # Ranks

    def groups(self, module: Module) -> Mapping[Axis, Sequence[int]]:
        """Return this rank's group along each axis that the module is spread over."""
        return {}

    def layouts(self, module: Module) -> Iterable[tuple[Tensor, Layout]]:
        """Yield the layouts of the parameters and buffers under a wrapper."""
        return ()

    # Parameters and tensors

    def substitutes(self, module: Module, gradients: bool) -> Substitutes | None:
        """Return the parameters under a module, or their gradients, if the framework keeps them elsewhere."""
        return None

    def stand_ins(self, module: Module, gradients: bool) -> Iterable[tuple[Tensor, Tensor, Layout | None]]:
        """Yield parameters that the model still has, each with what really holds it or its gradient here."""
        return ()

    def stretches(self, module: Module) -> Iterable[Stretch]:
        return ()

    def sinks(self, module: Module) -> Iterable[Sink]:
        return ()

    def made_alias(self, node: Any) -> bool:
        """Whether the framework's hooks put this autograd node behind a tensor, whose gradient it only hands on."""
        return False

    def fakes_gradient(self, attributes: Mapping[str, Any]) -> bool:
        """Whether what backward has just handed to the parameter with these attributes is only a placeholder."""
        return False

    def local_part(self, tensor: Tensor) -> tuple[Tensor, Layout | None] | None:
        """Return what this rank holds of a tensor subclass. This must not communicate."""
        return None

    def gathered(self, tensor: Tensor) -> Tensor | None:
        """Return the whole of a tensor subclass. This may communicate, so recording never asks."""
        return None

    # Steps

    def optimizers(self, module: Module) -> Iterable[Any]:
        """Yield what updates this module's weights, if the framework holds that and the user does not."""
        return ()

    def set_aside(self, module: Module) -> Iterable[tuple[Mapping[str, Any], Tensor]]:
        """Yield the tensors that are in an optimizer's group only while it steps, each after that group."""
        return ()

    def members(self, optimizer: Any) -> Iterable[Any]:
        """Yield the optimizers for which this one is only a container."""
        return ()

    def current_pass(self) -> Pass | None:
        return None

    def approximates_gradients(self, module: Module) -> bool:
        """Whether the wrapper reduces, on purpose, something other than the gradients themselves."""
        return False

    def training_call(self, model: Module, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """Return what `verify` is to call in the model's place, where the framework trains through a method."""
        return None

    def attach(self, job: Job) -> None:
        """Ask the runtime for patches. Called when something is watched and the framework is imported."""
