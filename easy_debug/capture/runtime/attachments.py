"""All that one watcher has put into the process, so that closing it leaves nothing."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

from easy_debug.adapters.frameworks.compile import keep_uncompiled
from easy_debug.base.listeners import Listeners
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime import hooks, patches
from easy_debug.capture.runtime.guard import guarded
from easy_debug.capture.runtime.shared_patches import shared_patches


class Attachments:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = [functools.partial(shared_patches.release, self)]
        lifetime.hook_exit()
        shared_patches.acquire(self)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def keep(self, hook: hooks.Hook) -> None:
        self._undo.append(hook.remove)

    def listen(self, listeners: Listeners, what: str, action: Callable[..., object]) -> None:
        self._undo.append(listeners.add(functools.partial(guarded, what, action)))

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., object] | None = None,
        after: Callable[..., object] | None = None,
        failed: Callable[..., object] | None = None,
    ) -> None:
        self._undo.append(patches.observe(owner, name, before, after, failed).undo)

    def observe_ops(self, namespace: str, observers: dict[str, OpObserver]) -> None:
        """See each call of these ops, on any device and from any caller, C++ included."""
        library = torch.library.Library(namespace, "IMPL")
        self._undo.append(library._destroy)
        # Every call passes this key on its way to a device's kernel, and no other op is touched.
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, observer in observers.items():
                op = getattr(getattr(torch.ops, namespace), name).default
                library.impl(
                    name, functools.partial(_kernel, op, below, observer), "BackendSelect", with_keyset=True
                )

    def enter(self, mode: _python_dispatch.TorchDispatchMode) -> None:
        mode.__enter__()
        self._undo.append(functools.partial(_leave, mode, threading.get_ident()))


class OpObserver:
    """`what` names the op in a warning."""

    what: str

    def before(self, args: tuple[Any, ...]) -> Any:
        """Return a token for the other two, or None if they need not be called."""

    def after(self, token: Any, result: Any) -> None: ...

    def failed(self, token: Any) -> None: ...


def _kernel(op: Any, below: Any, observer: OpObserver, keys: Any, *args: Any, **kwargs: Any) -> Any:
    token = guarded(observer.what, observer.before, args)
    try:
        result = op.redispatch(keys & below, *args, **kwargs)
    except BaseException:
        if token is not None:
            guarded(observer.what, observer.failed, token)
        raise
    if token is not None:
        guarded(observer.what, observer.after, token, result)
    return result


keep_uncompiled(_kernel)


def _leave(mode: Any, thread: int) -> None:
    """Leaving a mode pops the top of the stack, so modes that were entered since are set aside meanwhile."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    if thread != threading.get_ident() or not stack:
        return
    # If ours is gone, an earlier mode has popped it in its own place, and is the one left to pop.
    later = stack[stack.index(mode) + 1 :] if mode in stack else []
    # The base class moves a mode without telling it.
    for other in reversed(later):
        _python_dispatch.TorchDispatchMode.__exit__(other, None, None, None)
    mode.__exit__(None, None, None)
    for other in later:
        _python_dispatch.TorchDispatchMode.__enter__(other)
