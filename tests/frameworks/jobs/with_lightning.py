"""DEVICES [same-data]. `training_step` never calls `forward`, and the sanity validation comes first."""

import sys

import lightning
import torch
from telling import tell
from torch import nn
from torch.utils import data

devices, same_data = int(sys.argv[1]), "same-data" in sys.argv


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Sequential(nn.Linear(6, 12), nn.Tanh()), nn.Linear(12, 2)

    def error(self, batch):
        return nn.functional.mse_loss(self.last(self.body(batch[0])), batch[1])

    def training_step(self, batch, number):
        loss = self.error(batch)
        tell(self.global_rank, number, loss.item())
        return loss

    def validation_step(self, batch, number):
        self.log("error", self.error(batch), sync_dist=True)

    def loader(self, rows):
        sampler = data.DistributedSampler(rows, shuffle=False) if devices > 1 and not same_data else None
        return data.DataLoader(rows, 4 // devices, sampler=sampler)

    def train_dataloader(self):
        return self.loader(training)

    def val_dataloader(self):
        return self.loader(validation)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


torch.manual_seed(0)
training, validation = (data.TensorDataset(torch.randn(rows, 6), torch.randn(rows, 2)) for rows in (24, 8))
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(
    accelerator="cpu",
    devices=devices,
    max_epochs=1,
    accumulate_grad_batches=2,
    use_distributed_sampler=False,
    **quiet,
).fit(Regressor())
