"""Lightning scripts that know nothing of shardwise. The argument is a JSON object of choices."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

import lightning
import torch
from lightning.fabric.strategies import deepspeed as fabric_strategy
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.strategies import deepspeed as trainer_strategy
from safetensors.torch import save_file
from torch import nn

# An epoch has five micro-batches and an update two, so every other epoch ends inside a window.
MICRO_BATCH, MICRO_BATCHES, ACCUMULATED, EPOCHS, CLIP = 6, 5, 2, 4, 0.5
SAMPLES = torch.randn(MICRO_BATCHES * MICRO_BATCH, 8, generator=torch.Generator().manual_seed(0))
OPTIONS = Namespace(lr=0.01, data=AttributeDict(train=Path("data/train")))


class Autoencoder(lightning.LightningModule):
    def __init__(self, options, activation=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(8, 8), activation()) for _ in range(3))
        self.layers = nn.Sequential(*blocks)

    def forward(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def training_step(self, batch):
        return self(batch)

    def test_step(self, batch):
        self.log("loss", self(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.options.lr, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["hyper_parameters"] == {"options": OPTIONS, "activation": nn.Tanh}


def plain(kind):
    """Returns the weights that one process of plain torch reaches, and their loss."""
    model = Autoencoder(OPTIONS)
    [optimizer], [scheduler] = model.configure_optimizers()
    accumulated = ACCUMULATED if kind == "trainer" else 1
    for number, batch in enumerate(SAMPLES.split(MICRO_BATCH) * EPOCHS, 1):
        # Lightning divides the loss, and then the engine does so again, in real DeepSpeed too.
        (model(batch) / accumulated**2).backward()
        if number % accumulated == 0:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if number % MICRO_BATCHES == 0:
            scheduler.step()
    return model.state_dict() | {"loss": model(SAMPLES).detach()}


def on_cpus(module, accelerator, **options):
    """Lightning lets DeepSpeed run only on numbered GPUs."""
    module.CUDAAccelerator = accelerator
    devices = [torch.device("cpu", number) for number in range(int(os.environ["WORLD_SIZE"]))]
    accelerator.get_parallel_devices = staticmethod(lambda _: devices)
    strategy = module.DeepSpeedStrategy(**options)
    return {"strategy": strategy, "accelerator": "cpu", "devices": len(devices)}


def loader():
    """Lightning's own sampler would shuffle."""
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    sampler = torch.utils.data.DistributedSampler(SAMPLES, ranks, rank, shuffle=False)
    return torch.utils.data.DataLoader(SAMPLES, MICRO_BATCH // ranks, sampler=sampler)


def with_trainer(stage, folder, resume):
    model = Autoencoder(OPTIONS)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        **on_cpus(trainer_strategy, lightning.pytorch.accelerators.CPUAccelerator, stage=stage),
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=CLIP,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader(), ckpt_path=resume)
    [trained] = trainer.test(model, loader())
    [loaded] = trainer.test(model, loader(), ckpt_path=saver.best_model_path)
    assert loaded == trained
    return model, torch.tensor(trained["loss"])


def with_fabric(stage, folder, resume):
    config = {"zero_optimization": {"stage": stage}, "gradient_clipping": CLIP}
    config["train_micro_batch_size_per_gpu"] = loader().batch_size
    accelerator = lightning.fabric.accelerators.CPUAccelerator
    fabric = lightning.Fabric(**on_cpus(fabric_strategy, accelerator, config=config))
    fabric.launch()
    module = Autoencoder(OPTIONS)
    [optimizer], [scheduler] = module.configure_optimizers()
    model, optimizer = fabric.setup(module, optimizer)
    batches = fabric.setup_dataloaders(loader())
    state = {"model": model, "optimizer": optimizer, "schedule": scheduler, "epoch": -1}
    state["options"] = None if resume else OPTIONS
    if resume:
        fabric.load(resume, state)
    assert state["options"] == OPTIONS
    for epoch in range(state["epoch"] + 1, EPOCHS):
        for batch in batches:
            fabric.backward(model(batch), model=model)
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        fabric.save(f"{folder}/epoch={epoch}.ckpt", state | {"epoch": epoch})
    with torch.no_grad():
        return module, model(SAMPLES)


def train(kind, stage, folder, resume=None):
    import deepspeed

    model, loss = (with_trainer if kind == "trainer" else with_fabric)(stage, folder, resume)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    if torch.distributed.get_rank() == 0:
        save_file(weights | {"loss": loss}, f"{folder}/result.safetensors")


if __name__ == "__main__":
    train(**json.loads(sys.argv[-1]))
