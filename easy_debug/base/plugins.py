"""Finds the classes in a folder, so that adding one takes a file and no list."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TypeVar

Base = TypeVar("Base")


def classes_in(package: str, base: type[Base]) -> list[type[Base]]:
    """Return the subclasses of `base` that a package's modules define, in the order of the modules' names."""
    folders = importlib.import_module(package).__path__
    names = sorted(f"{package}.{entry.name}" for entry in pkgutil.iter_modules(folders))
    return [
        value
        for name in names
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == name
    ]
