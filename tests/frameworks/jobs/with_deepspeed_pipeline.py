"""One stage for each rank."""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from telling import RANK, WORLD, tell
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layers = [nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 11)]
batches = map(tuple, torch.randint(11, (6, 2, 8)))
model = PipelineModule(layers, num_stages=WORLD, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
# The bound is never reached, but the stages still reduce their norms.
config = {"train_batch_size": 16, "gradient_accumulation_steps": 2, "gradient_clipping": 100.0}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-2), config=config)[0]
for step in range(3):
    tell(RANK, step, engine.train_batch(batches).item())
