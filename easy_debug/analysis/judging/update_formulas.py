"""What SGD and Adam do to a weight, element by element."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from easy_debug.schema.record import STEP_COUNTER


class Given(NamedTuple):
    """What an optimizer had before it stepped. The keys of state and settings are those of torch's optimizers."""

    weight: np.ndarray
    gradient: np.ndarray
    state: Mapping[str, np.ndarray]


class Move(NamedTuple):
    by: np.ndarray
    # What it would be if none of its terms cancelled, which sets its rounding.
    size: np.ndarray
    # The moments that it leaves, each as its value and that value's size.
    moments: Mapping[str, Move] = {}


Settings = Mapping[str, float]
# Raises KeyError where a setting or a moment that it needs is not there.
Formula = Callable[[Given, Settings], Move]


def _with_decay(given: Given, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    decay = settings.get("weight_decay", 0.0) * given.weight
    return given.gradient + decay, np.abs(given.gradient) + np.abs(decay)


def _sgd(given: Given, settings: Settings, nesterov: bool) -> Move:
    rate, momentum = settings["lr"], settings["momentum"]
    gradient, size = _with_decay(given, settings)
    velocity = gradient
    if momentum and (before := given.state.get("momentum_buffer")) is not None:
        velocity, size = momentum * before + (1 - settings["dampening"]) * gradient, size + np.abs(before)
    move = -rate * (gradient + momentum * velocity if nesterov else velocity)
    return Move(move, rate * size * (1 + nesterov), {"momentum_buffer": Move(velocity, size)} if momentum else {})


def _adam(given: Given, settings: Settings, decoupled: bool) -> Move:
    state, rate, first, second = given.state, settings["lr"], settings["betas.0"], settings["betas.1"]
    gradient, size = (given.gradient, np.abs(given.gradient)) if decoupled else _with_decay(given, settings)
    mean, square, step = 0.0, 0.0, 1.0
    if "exp_avg" in state:
        mean, square = state["exp_avg"], state["exp_avg_sq"]  # type: ignore[assignment]
        step += float(state[STEP_COUNTER][0]) if STEP_COUNTER in state else settings[STEP_COUNTER]
    squares = second * square + (1 - second) * gradient**2
    means = Move(first * mean + (1 - first) * gradient, first * np.abs(mean) + (1 - first) * size)
    moments = {"exp_avg": means, "exp_avg_sq": Move(squares, second * square + (1 - second) * size**2)}
    if "max_exp_avg_sq" in state:
        squares = np.maximum(squares, state["max_exp_avg_sq"])
        moments["max_exp_avg_sq"] = Move(squares, np.maximum(squares, moments["exp_avg_sq"].size))
    factor = rate / (1 - first**step) / (np.sqrt(squares / (1 - second**step)) + settings["eps"])
    move = -factor * means.by
    if decoupled:
        move -= rate * settings.get("weight_decay", 0.0) * given.weight
    return Move(move, factor * means.size, moments)


def formula_of(name: str, flags: Mapping[str, object]) -> Formula:
    """Take the name of one of torch's three classes, and a group's settings that are no numbers."""
    if name == "SGD":
        return partial(_sgd, nesterov=bool(flags.get("nesterov")))
    return partial(_adam, decoupled=name == "AdamW" or bool(flags.get("decoupled_weight_decay")))


FORMULAS: list[Formula] = [
    partial(_adam, decoupled=True),
    partial(_sgd, nesterov=False),
    partial(_adam, decoupled=False),
    partial(_sgd, nesterov=True),
]
