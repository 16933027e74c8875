"""`run --repeatable`, and the findings that point to it."""

import torch
from launching import python, script
from recording import recording, train
from torch import nn

import easy_debug as ed

JOB = """
    import random, sys
    import numpy as np
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.rnn = nn.GRU(8, 8, 2, batch_first=True, dropout=0.5)

        def forward(self, x):
            return self.rnn(self.layer(x))[0]

    torch.seed(), random.seed(), np.random.seed(None)
    assert np.random.default_rng(7).random() == np.random.Generator(np.random.PCG64(7)).random()
    assert torch.jit.script(nn.Dropout())(torch.ones(9)).all()
    torch.jit.script(nn.MultiheadAttention(8, 2))
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batch = torch.randn(4, 5, 8) + random.random() + np.random.rand() + np.random.default_rng().random()
    for part in batch.chunk(int(sys.argv[1])):
        (model(part).square().sum() / 4).backward()
    optimizer.step()
    print(torch.are_deterministic_algorithms_enabled())
"""


def test_a_job_that_seeds_nothing_and_has_dropout_compares_across_batch_sizes():
    for parts in (1, 2):
        ran = python(
            "-m",
            "easy_debug",
            "run",
            "--repeatable",
            "--no-check",
            "--exclude",
            r"^rnn\.1$",
            "--path",
            parts,
            script(JOB),
            parts,
        )
        assert ran.stdout == "True\n"
    ed.compare_runs("logs/2", "logs/1").assert_ok()


def test_a_finding_points_to_it_only_where_the_model_draws():
    def run(name, seed, dropout, scale=1.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout))
        model[1].register_forward_hook(lambda module, args, output: output * scale)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(seed)
        with recording(name) as folder, ed.watch(model, optimizer):
            train(model, optimizer)
        return folder

    message = ed.compare_runs(run("a", 1, 0.5), run("b", 2, 0.5)).first.message
    assert "--repeatable" in message and "verify" in message
    assert "--repeatable" not in ed.compare_runs(run("c", 1, 0.0, 2.0), run("d", 1, 0.0)).first.message
    assert "--repeatable" not in ed.compare_runs(run("same draws", 1, 0.5, 2.0), "logs/a").first.message
