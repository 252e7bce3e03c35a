"""Prints a hash of the trained weights for every optimizer, stage, dtype, offload and rank count.

A change that leaves the maths alone must leave this table alone. Run it on both commits, on one
machine, and compare the outputs with diff. A refused combination is listed with its error's class.
"""

import argparse
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

STEPS, MICRO_BATCHES = 5, 2
VOCABULARY, WIDTH = 29, 24

Factory = Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, Factory] = {
    "Adam": partial(sw.optim.Adam, lr=0.02, weight_decay=0.01, amsgrad=True),
    "AdamW": partial(sw.optim.AdamW, lr=0.02),
    "SGD": partial(sw.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "Adagrad": partial(sw.optim.Adagrad, lr=0.05),
    "RAdam": partial(sw.optim.RAdam, lr=0.02, betas=(0.9, 0.9)),
    "Lion": partial(sw.optim.Lion, lr=0.01, weight_decay=0.1),
    "Lamb": partial(sw.optim.Lamb, lr=0.05),
    "Lars": partial(sw.optim.Lars, lr=2.0, momentum=0.9, weight_decay=0.01),
    "Ralamb": partial(sw.optim.Ralamb, lr=0.02),
    "RangerLars": partial(sw.optim.RangerLars, lr=0.02, k=2),
    "OneBitAdam": partial(sw.optim.OneBitAdam, betas=(0.9, 0.5), freeze_step=2),
    "OneBitLamb": partial(sw.optim.OneBitLamb, betas=(0.9, 0.5), freeze_step=2),
    "ZeroOneAdam": partial(
        sw.optim.ZeroOneAdam, betas=(0.9, 0.5), var_freeze_step=2, local_step_scaler=1
    ),
    "torch.AdamW": partial(torch.optim.AdamW, lr=0.02),
    # These two run their own code: the first needs single elements, the second whole tensors.
    "torch.RMSprop": partial(torch.optim.RMSprop, lr=0.01),
    "torch.Adafactor": partial(torch.optim.Adafactor, lr=0.02),
}


class Model(nn.Module):
    """A language model with a tied head, and a block that only some micro-batches use."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor, depth: int) -> torch.Tensor:
        x = self.embed(tokens[:-1])
        for block in list(self.blocks)[:depth]:
            x = x + block(x).tanh()
        return nn.functional.cross_entropy(self.head(x).float(), tokens[1:])


def train(
    factory: Factory, stage: int, dtype: torch.dtype, folder: str | None, shard_ranks: int
) -> str:
    """Hashes this rank's weights and masters, and each step's norm."""
    torch.manual_seed(0)
    model = Model().to(dtype)
    opt = sw.shard(
        model,
        factory(model.parameters()),
        stage=stage,
        clip_norm=1.0,
        # The first scale overflows, so a skipped step is part of the table.
        loss_scale=sw.DynamicLossScale(initial=2**14, hysteresis=1)
        if dtype == torch.float16
        else None,
        offload="disk" if folder else None,
        offload_dir=folder,
        shard_group_size=shard_ranks if stage else None,
        bucket_size=768,
        verbose=False,
    )
    digest = hashlib.sha256()
    torch.manual_seed(1 + dist.get_rank())
    for step in range(STEPS):
        for _ in range(MICRO_BATCHES):
            opt.scale(model(torch.randint(VOCABULARY, (9,)), depth=3 - step % 2)).backward()
        opt.step(micro_batches=MICRO_BATCHES)
        opt.zero_grad()
        assert opt.last_step is not None
        digest.update(repr(opt.last_step.grad_norm).encode())
    masters = opt.full_parameters()
    opt.close()
    for tensor in [*masters.values(), *model.parameters()]:
        digest.update(bytes(tensor.detach().flatten().view(torch.uint8).tolist()))
    return digest.hexdigest()


def print_table() -> None:
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    dtypes = torch.float32, torch.bfloat16, torch.float16
    with tempfile.TemporaryDirectory() as disk:
        for name, stage, dtype, folder, shard_ranks in itertools.product(
            OPTIMIZERS, range(4), dtypes, (None, disk), sorted({1, ranks})
        ):
            if stage == 0 and shard_ranks > 1:
                continue
            try:
                result = train(OPTIMIZERS[name], stage, dtype, folder, shard_ranks)
            except sw.Error as error:
                result = type(error).__name__
            results = [""] * ranks
            dist.all_gather_object(results, result[:16])
            if dist.get_rank() == 0:
                case = f"{ranks=} {shard_ranks=} {name} {stage=} {dtype} disk={bool(folder)}"
                print(case, *results, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    for ranks in parser.parse_args().ranks:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run(
            [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", __file__],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            check=True,
        )


if __name__ == "__main__":
    print_table() if "RANK" in os.environ else main()
