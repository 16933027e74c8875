"""Calls a small model, or a port of it that has other names and splits its fused projection."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)
        self.gate_up, self.down = nn.Linear(16, 64), nn.Linear(32, 50)

    def forward(self, ids):
        gate, up = self.gate_up(self.norm(self.embed(ids))).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self, original, swaps):
        super().__init__()
        self.tokens, self.ln, self.w2 = original.embed, original.norm, original.down
        self.w1, self.w3 = nn.Linear(16, 32), nn.Linear(16, 32)
        halves = zip(original.gate_up.weight.chunk(2), original.gate_up.bias.chunk(2))
        for layer, (weight, bias) in zip((self.w3, self.w1) if swaps else (self.w1, self.w3), halves):
            layer.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, ids):
        x = self.ln(self.tokens(ids))
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("original", "port"))
    parser.add_argument("--fault", action="store_true", help="load the two halves the other way round")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    ids, model = torch.randint(50, (2, 9)), Original()
    with torch.no_grad():
        (Port(model, arguments.fault) if arguments.which == "port" else model)(ids)
