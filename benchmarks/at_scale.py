"""What recording asks of a GPU at the shapes of Llama 7B, counted on meta tensors."""

from __future__ import annotations

import statistics

from counting import llama_steps
from timing import recording, show


def llama() -> None:
    with recording("llama", strict=1) as folder:
        first, second, *light, full = llama_steps(folder, 32, [*range(18), 100], "auto")
    name, every = "Llama 7B's shapes at `auto`", [first, second, *light, full]
    show(f"{name}: synchronisations a step", f"{max(step.waits for step in every)}", "1")
    peak = f"{max(step.peak_bytes for step in light) / 1e6:.0f} MB but in the first and each hundredth step"
    show("Its extra device memory", f"{max(step.peak_bytes for step in every) / 1e6:.0f} MB", "256 MB", peak)
    usual = statistics.mean(step.written for step in light)
    detail = f"{usual / 1e6:.2f} MB in 99 steps of 100, and {full.written / 1e6:.1f} MB in the other"
    show("Its bytes a rank and step", f"{(0.99 * usual + 0.01 * full.written) / 1e6:.2f} MB", "2 MB", detail)
    detail = f"{full.ops:,} in each hundredth step, and {first.ops:,} in the first"
    show("Its kernels a step", f"{statistics.mean(step.ops for step in light):,.0f}", "", detail)
