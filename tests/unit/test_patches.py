"""Patches and import callbacks, beside those of other libraries."""

import importlib
import sys
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from easy_debug.capture.runtime.imports import when_imported
from easy_debug.capture.runtime.patches import Patch, observe, override


def library():
    return types.SimpleNamespace(call=lambda: [])


def ours(owner, label):
    return Patch(owner, "call", lambda original: [*original(), label])


def theirs(owner):
    """Patch as most libraries do, and return what puts back what was there."""
    original = owner.call
    owner.call = lambda: [*original(), "theirs"]
    return lambda: setattr(owner, "call", original)


@given(st.permutations(range(4)), st.integers(0, 4))
def test_patches_are_undone_in_any_order_around_a_foreign_one(order, foreign_at):
    owner = library()
    original = owner.call
    patches = [ours(owner, label) for label in range(foreign_at)]
    undo_theirs = theirs(owner)
    patches += [ours(owner, label) for label in range(foreign_at, 4)]
    left = [*range(foreign_at), "theirs", *range(foreign_at, 4)]
    for label in order:
        patches[label].undo()
        left.remove(label)
        assert owner.call() == left
    undo_theirs()
    assert owner.call() == []
    ours(owner, "again").undo()
    assert owner.call is original


def test_a_patch_that_a_library_has_taken_off_with_its_own_is_not_put_back():
    owner = library()
    original, undo_theirs = owner.call, theirs(owner)
    patch = ours(owner, "ours")
    undo_theirs()
    patch.undo()
    assert owner.call is original


def test_an_inherited_method_is_inherited_again():
    class Base:
        def call(self):
            return "base"

    class Child(Base):
        pass

    patch = Patch(Child, "call", lambda original, self: original(self).upper())
    assert (Child().call(), Base().call()) == ("BASE", "base")
    patch.undo()
    assert "call" not in vars(Child)


@pytest.mark.parametrize(
    "patch", [lambda *at, fail: observe(*at, fail, fail), lambda *at, fail: override(*at, fail)]
)
def test_a_callback_that_fails_warns_and_changes_nothing(patch):
    owner = library()
    patch(owner, "call", fail=lambda *seen: {}["key"])
    with pytest.warns(RuntimeWarning, match="KeyError"):
        assert owner.call() == []


def test_a_callback_runs_once_its_module_has_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], list(sys.meta_path)
    when_imported("late_library", lambda: seen.append(sys.modules["late_library"].VALUE))
    when_imported("late_library", lambda: seen.append("cancelled"))()
    assert importlib.util.find_spec("late_library").origin.endswith("late_library.py") and seen == []
    module = importlib.import_module("late_library")
    del sys.modules["late_library"]
    assert seen == [3] and sys.meta_path == finders
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
