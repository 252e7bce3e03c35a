"""A LightningModule that knows nothing of shardwise. Importing Lightning takes seconds."""

import lightning.pytorch as pl
import torch
from torch import nn

from support import small_task


class Module(pl.LightningModule):
    def __init__(self, rule="sgd", seed=0, late=False, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = None if late else small_task.network(seed)

    def configure_model(self):
        if self.net is None:
            with torch.device("meta"):
                self.net = small_task.network()

    def configure_optimizers(self):
        optimizer = small_task.optimizer(self.hparams.rule, self.parameters())
        schedule = {"scheduler": small_task.scheduler(optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def forward(self, batch):
        return small_task.loss(self.net, batch)

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch), sync_dist=True)

    test_step = validation_step


class TwoOptimizers(Module):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.automatic_optimization = False

    def configure_optimizers(self):
        first, *rest = self.net
        return [
            small_task.optimizer("sgd", first.parameters()),
            small_task.optimizer("adamw", nn.Sequential(*rest).parameters()),
        ]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self(batch))
                self.clip_gradients(optimizer, 0.2, "norm")
                optimizer.step()


class Manual(Module):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return small_task.optimizer("sgd", self.parameters())

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self(batch))
        self.optimizers().step()


class WithHooks(Module):
    """Its checkpoint has an entry of its own, and a weight that differs from the trained one."""

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        weights["net.0.bias"] = weights["net.0.bias"] * 2
        checkpoint["norm"] = weights["net.0.weight"].norm()

    def on_load_checkpoint(self, checkpoint):
        self.saved_norm = checkpoint["norm"]
