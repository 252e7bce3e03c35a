"""Train a small mixture of experts with data, tensor and expert parallelism on CPU ranks.

    torchrun --standalone --nproc-per-node 4 examples/mixture_of_experts.py [--checkpoint DIR]

By default, pairs of ranks read the same data and split the attention heads between them, and the
experts are spread over all ranks. A checkpoint resumes under any other --tp and --ep.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.functional_collectives import all_to_all_single
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise as sw

LAYERS, WIDTH, HEAD_WIDTH, EXPERTS, CONTEXT = 2, 64, 16, 8, 32
SEQUENCES = 16  # in each step, on all ranks together


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # Each tensor-parallel rank gets some of the heads.
        heads = (
            f(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k, v = heads
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    """Each token goes to one expert, on whichever rank that is."""

    def __init__(self, tp: DeviceMesh, ep: DeviceMesh) -> None:
        super().__init__()
        self.tp, self.ep = tp, ep
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up, self.down = (
            nn.Parameter(distribute_tensor(torch.randn(EXPERTS, *shape) * 0.05, ep, [Shard(0)]))
            for shape in ((WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH))
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        # Ranks with the same data divide its tokens, or the experts would count each several times.
        own = (
            DTensor.from_local(t, self.tp, [Replicate()]).redistribute(placements=[Shard(0)])
            for t in (tokens, chosen)
        )
        y = self.dispatch(*(t.to_local() for t in own))
        y = DTensor.from_local(y, self.tp, [Shard(0)]).full_tensor()
        return (y * weights[:, None]).view_as(x)

    def dispatch(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        group, order = self.ep.get_group(), chosen.argsort()
        sent = chosen.bincount(minlength=EXPERTS).view(self.ep.size(), -1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        here, there = received.sum(1).tolist(), sent.sum(1).tolist()
        rows = all_to_all_single(tokens[order], here, there, group)

        up, down = self.up.to_local(), self.down.to_local()
        runs = enumerate(rows.split(received.flatten().tolist()))
        rows = torch.cat([(run @ up[i % len(up)]).relu() @ down[i % len(up)] for i, run in runs])
        return all_to_all_single(rows, there, here, group)[order.argsort()]


class Block(nn.Module):
    def __init__(self, tp: DeviceMesh, ep: DeviceMesh) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        plan = {name: ColwiseParallel() for name in "qkv"}
        self.attention = parallelize_module(Attention(), tp, {**plan, "out": RowwiseParallel()})
        self.experts = Experts(tp, ep)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x))
        return x + self.experts(self.norms[1](x))


class Model(nn.Module):
    def __init__(self, tp: DeviceMesh, ep: DeviceMesh) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(tp, ep) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions.weight)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a mixture of experts with Muon.")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--tp", type=int, default=2, choices=(1, 2, 4), help="ranks on one batch")
    parser.add_argument(
        "--ep", type=int, default=4, choices=(1, 2, 4, 8), help="ranks per set of experts"
    )
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save in")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    if ranks % args.ep or args.ep % args.tp or SEQUENCES % ranks:
        parser.error(f"--tp must divide --ep, that the number of ranks, and that {SEQUENCES}")
    dense = init_device_mesh("cpu", (ranks // args.tp, args.tp), mesh_dim_names=("dp", "tp"))
    sparse = init_device_mesh("cpu", (ranks // args.ep, args.ep), mesh_dim_names=("copies", "ep"))

    torch.manual_seed(0)
    model = Model(dense["tp"], sparse["ep"])
    muon = sw.optim.Muon(model, lr=0.02, adamw_lr=0.01)
    optimizer = sw.shard(model, muon, stage=args.stage, clip_norm=1.0, group=dense["dp"])
    done = optimizer.load(args.checkpoint) if args.checkpoint and args.checkpoint.exists() else 0

    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    sequences = text.long().unfold(0, CONTEXT + 1, CONTEXT)
    for step in range(done + 1, done + args.steps + 1):
        torch.manual_seed(step)
        everyones = sequences[torch.randint(len(sequences), (SEQUENCES,))]
        batch = everyones.chunk(dense["dp"].size())[dense.get_local_rank("dp")]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == done + 1 or step % 10 == 0:
            dist.all_reduce(total := loss.detach() / ranks)
            if dist.get_rank() == 0:
                print(f"step {step}/{done + args.steps}  loss {total:.3f}", flush=True)

    if args.checkpoint:
        optimizer.save(args.checkpoint, done + args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
