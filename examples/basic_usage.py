"""Dump a few values, and read them back."""

import os

import numpy as np
import torch

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.easy_compare import load_file

# Usually set in the shell or in a .env file. While it is off, easy_dump does nothing.
os.environ.setdefault("ENABLE_EASY_DUMP", "1")


def forward() -> list[str | None]:
    activation = torch.linspace(-1, 1, 12).reshape(3, 4)
    return [
        easy_dump(activation, ["layer1", "activation"], training_step=100),
        easy_dump({"weight": activation.T, "frozen": False}, "state"),
        easy_dump(np.arange(5), "indices"),
        easy_dump({"lr": 3e-4, "schedule": "cosine"}, "config"),
        easy_dump(activation, "summary", value_formatter=lambda x: f"mean {x.mean():.3f}"),
    ]


paths = [path for path in forward() if path]
for path in paths:
    print(os.path.relpath(path))
if paths:
    print(load_file(paths[0]))
    for record in ed.open_run(os.path.dirname(paths[0])).records():
        print(record)
