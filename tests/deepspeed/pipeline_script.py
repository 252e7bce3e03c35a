"""A DeepSpeed pipeline script. The tests run it with nothing changed but its import.

Its argument is a JSON list of jobs, so that one launch serves many tests.
"""

import json
import sys
from pathlib import Path

import deepspeed
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, WIDTH = 13, 8


class Tokens(nn.Embedding):
    def forward(self, tokens):
        return 0.3 * super().forward(tokens), tokens % 3


class Block(nn.Module):
    def __init__(self, hidden, dropout):
        super().__init__()
        self.kinds, self.norm = nn.Embedding(3, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs):
        x, kinds = inputs
        return x + self.down(self.dropout(self.up(self.norm(x) + self.kinds(kinds)).tanh())), kinds


def head(tokens, inputs):
    return 0.3 * inputs[0] @ tokens.weight.T


def loss_of(logits, labels):
    return cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def run(job):
    torch.manual_seed(0)
    pipe = deepspeed.pipe
    layers = [
        pipe.TiedLayerSpec("tokens", Tokens, VOCABULARY, WIDTH),
        *(pipe.LayerSpec(Block, hidden, job.get("dropout", 0)) for hidden in (33, 9, 9, 17, 9)),
        pipe.TiedLayerSpec("tokens", Tokens, VOCABULARY, WIDTH, forward_fn=head),
    ]
    model = deepspeed.PipelineModule(layers, loss_fn=loss_of, **job["module"])
    tokens = torch.randint(VOCABULARY, (48, 6), generator=torch.Generator().manual_seed(1))
    data = TensorDataset(tokens, (tokens * 5 + 1) % VOCABULARY)
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=[p for p in model.parameters() if p.requires_grad],
        training_data=data if job.get("loader") else None,
        config=job["config"],
    )
    # DeepSpeed's own loader forks workers, which can hang once a process has threads.
    place = engine.grid.get_data_parallel_world_size(), engine.grid.get_data_parallel_rank()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, *place))
    batches = None if job.get("loader") else deepspeed.utils.RepeatingLoader(loader)

    losses = [engine.train_batch(batches).item() for _ in range(job["steps"])]
    losses.append(engine.eval_batch(iter(loader)).item())
    if engine.global_rank == 0:
        counters = engine.global_steps, engine.global_samples, engine.micro_batches
        torch.save({"losses": losses, "counters": counters, "cuts": model.parts}, job["result"])
    engine.destroy()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(job)
