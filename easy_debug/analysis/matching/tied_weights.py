"""Safetensors keeps one name of a tied weight. This gives the others back, where a file shows the tie."""

from __future__ import annotations

from collections.abc import Hashable

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.matching.key_names import Leaves
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest


class _Alias:
    def __init__(self, tensor: Dense):
        self.tensor = tensor


def _tensors(leaves: Leaves) -> dict[str, Dense]:
    return {name: value for name, (_, value) in leaves.items() if isinstance(value, Dense) and value.size}


def with_noted_aliases(leaves: Leaves) -> Leaves:
    """Add the names that `save_model` noted in the header. `settle` takes those out again that nothing needs."""
    noted = {alias: _Alias(dense) for dense in _tensors(leaves).values() for alias in dense.aliases or ()}
    return leaves | {alias: ((), value) for alias, value in noted.items() if alias not in leaves}


def _settle_noted(own: Leaves, other: Leaves) -> dict[str, str]:
    names = {id(dense): name for name, dense in _tensors(own).items()}
    restored = {}
    for name, (_, value) in list(own.items()):
        if not isinstance(value, _Alias):
            continue
        counterpart = other[name][1] if name in other else None
        counterpart = counterpart.tensor if isinstance(counterpart, _Alias) else counterpart
        # A part of a tensor is dropped and noted in the same way, and cannot be given back.
        if counterpart is None or getattr(counterpart, "shape", value.tensor.shape) != value.tensor.shape:
            del own[name]
        else:
            own[name], restored[name] = ((), value.tensor), names[id(value.tensor)]
    return restored


def _restore_shared(own: Leaves, other: Leaves) -> dict[str, str]:
    """`save_pretrained` notes nothing, but the other side may hold both names in one memory."""
    tensors, others = _tensors(own), _tensors(other)
    kept: dict[Hashable, str] = {
        dense.memory: name
        for name, dense in others.items()
        if name in tensors and tensors[name].aliases is not None
    }
    restored = {
        name: kept[dense.memory] for name, dense in others.items() if name not in own and dense.memory in kept
    }
    own.update({name: own[twin] for name, twin in restored.items()})
    return restored


def settle(sides: list[Leaves]) -> list[tuple[Which, str, str]]:
    """Return each name that was given back: the side that lacked it, the name, and the name that was kept."""
    return [
        (which, name, kept)
        for restore in (_settle_noted, _restore_shared)
        for which in Which
        for name, kept in restore(sides[which], sides[which.other]).items()
    ]


def equal_twin(name: str, lacking: Leaves, other: Leaves) -> str | None:
    """Return a key whose bits the lacking one has. That proves no tie: layers may be copies of each other."""
    tensors, dense = _tensors(lacking), other[name][1]
    if not isinstance(dense, Dense):
        return None
    alike = [
        (twin, value)
        for twin, value in _tensors(other).items()
        if twin in tensors and tensors[twin].aliases is not None and value.shape == dense.shape
    ]
    own = digest(dense) if alike else None
    return next((twin for twin, value in alike if digest(value) == own), None)
