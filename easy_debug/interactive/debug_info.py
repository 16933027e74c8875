"""`debug_info`: the traces that a scripted, traced, compiled, exported or fx object holds."""

from __future__ import annotations

import gc
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from easy_debug.base.text import count
from easy_debug.interactive.console import write_whole
from easy_debug.tensors.torch_tensors import dtype_name

_AMBIENT = (
    "___check_global_state",
    "___check_torch_function",
    "utils_device",
    "top_saved_tensors_hooks",
    "_dynamo_",
)
_MOST_GUARDS = 30


def _indented(text: str) -> str:
    return textwrap.indent(text.strip("\n"), "    ")


def _fx(module: Any) -> Iterator[str]:
    inputs = []
    for node in (node for node in module.graph.nodes if node.op == "placeholder"):
        example = next(
            (node.meta[key] for key in ("example_value", "val", "tensor_meta") if key in node.meta), None
        )
        shape = getattr(example, "shape", None)
        inputs.append(f"{node.name}: {dtype_name(example.dtype)}{list(shape)}" if shape is not None else node.name)  # type: ignore[union-attr]
    yield f"  inputs: {', '.join(inputs) or 'none'}"
    yield "  graph:"
    yield _indented(module.code)


def _script(thing: Any) -> Iterator[str]:
    methods = (
        {name: getattr(thing, name) for name in thing._c._method_names()}
        if hasattr(thing, "_c")
        else {thing.name: thing}
    )
    for name, method in methods.items():
        inputs = []
        for value in method.graph.inputs():
            kind = value.type()
            sizes = kind.sizes() if isinstance(kind, torch._C.TensorType) else None
            text = (
                f"{dtype_name(kind.dtype())}{sizes}"
                if sizes is not None
                else f"{kind} (any shape)"
                if str(kind) == "Tensor"
                else kind
            )
            inputs += [f"{value.debugName()}: {text}"] * (not isinstance(kind, torch._C.ClassType))
        yield from (f"TorchScript {name}", f"  inputs: {', '.join(inputs) or 'none'}", "  graph:")
        yield _indented(str(method.inlined_graph))


def _guards(entry: Any) -> list[str]:
    manager = getattr(entry, "guard_manager", None) or entry.check_fn
    guards = [
        guard.partition("  #")[0].strip()
        for guard in manager.code_parts
        if not any(word in guard for word in _AMBIENT)
    ]
    guards = sorted(
        (re.sub(r"DispatchKeySet\(.*?\), ", "", guard) for guard in guards), key=lambda g: "check_tensor" not in g
    )
    return guards[:_MOST_GUARDS] + [f"and {len(guards) - _MOST_GUARDS} more"] * (len(guards) > _MOST_GUARDS)


def _variants(code: CodeType, names: dict[str, Any], graphs: dict[str, Any], seen: set[CodeType]) -> Iterator[str]:
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    entries = _debug_get_cache_entry_list(code) if code not in seen else []
    seen.add(code)
    # Dynamo keeps the variant that it used last in front.
    for number, entry in enumerate(sorted(entries, key=lambda entry: str(getattr(entry, "compile_id", "")))):
        yield f"torch.compile of {code.co_name}, variant {number + 1} of {len(entries)}"
        yield "  guards:"
        yield from map(_indented, _guards(entry))
        for name in entry.code.co_names:
            if name.startswith("__compiled_fn"):
                yield from (
                    _fx(graphs[name])
                    if name in graphs
                    else ["  this torch no longer holds the graph; TORCH_LOGS=graph_code prints it"]
                )
    for name in (name for entry in entries for name in entry.code.co_names if name.startswith("__resume_at")):
        rest = names.get(name)
        # A continuation with free variables is made by a function that holds its code.
        codes = [
            getattr(rest, "__code__", None),
            *(cell.cell_contents for cell in getattr(rest, "__closure__", None) or ()),
        ]
        for inner in (inner for inner in codes if isinstance(inner, CodeType)):
            yield from _variants(inner, names, graphs, seen)


def _compiled(thing: Any) -> Iterator[str]:
    from torch._dynamo import external_utils, utils

    module = getattr(thing, "_orig_mod", thing)
    if isinstance(module, torch.nn.Module):
        # Dynamo enters torch's own modules through a wrapper, and any module behind a graph break by itself.
        functions = [type(part).forward for part in module.modules()]
        if type(module).__module__.startswith("torch."):
            functions.append(external_utils.wrap_inline(module))
    else:
        functions = [inspect.unwrap(getattr(thing, "_torchdynamo_orig_callable", thing))]
    modules = (found for found in gc.get_objects() if issubclass(type(found), torch.fx.GraphModule))
    graphs = {found.meta.get("backend_id"): found for found in modules if "meta" in vars(found)}
    seen: set[CodeType] = set()
    known = [function for function in functions if hasattr(function, "__code__")]
    lines = [
        line for function in known for line in _variants(function.__code__, function.__globals__, graphs, seen)
    ]
    yield from lines or ["torch.compile: nothing has been compiled yet; call it first"]
    places = {(code.co_filename, code.co_name) for code in seen}
    breaks = {
        f"{reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}: {reason.reason.splitlines()[0]}": None
        for reason in utils.graph_break_reasons
        if any((frame.filename, frame.name) in places for frame in reason.user_stack)
    }
    yield count(len(breaks), "graph break")
    yield from (f"  {line}" for line in breaks)


def _lines(thing: Any) -> Iterator[str]:
    if isinstance(thing, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        yield from _script(thing)
    elif isinstance(thing, torch.export.ExportedProgram):
        yield "torch.export program"
        yield from _fx(thing.graph_module)
        yield from (f"  {symbol} in {bounds}" for symbol, bounds in thing.range_constraints.items())
    elif isinstance(thing, torch.fx.GraphModule):
        yield "fx graph module"
        yield from _fx(thing)
    elif any(
        getattr(thing, name, None) is not None
        for name in ("_orig_mod", "_torchdynamo_orig_callable", "_compiled_call_impl")
    ):
        yield from _compiled(thing)
    else:
        yield f"this {type(thing).__name__} holds no trace: it is not scripted, traced, compiled, exported or an fx module"


def debug_info(obj: Any, file: Any = None) -> None:
    """Print each trace that an object holds, with its input shapes and its graph."""
    write_whole("".join(f"{line}\n" for line in _lines(obj)), file)
