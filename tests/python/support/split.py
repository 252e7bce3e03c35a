"""A model that can be split in every way, and a loop that trains it split or whole."""

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.functional import cross_entropy, gelu

from support.checks import distance
from support.models import fill
from support.reference import PLAIN

# Few of these divide by 2, 3 or 4.
VOCABULARY, WIDTH, HIDDEN, GATED, EXPERTS, DEPTH, LENGTH = 29, 12, 23, 7, 5, 2, 5


@dataclass(frozen=True)
class Ways:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def size(self):
        return self.pp * self.dp * self.tp

    def __str__(self):
        return ",".join(f"{name}{ways}" for name, ways in vars(self).items() if ways > 1)


@functools.cache
def meshes(ways):
    """Experts lie on the ranks that the other two axes have, as in torchtitan and Transformers."""
    ranks = torch.arange(ways.size)
    dense = DeviceMesh("cpu", ranks.view(ways.pp, -1, ways.tp), mesh_dim_names=("pp", "dp", "tp"))
    sparse = DeviceMesh("cpu", ranks.view(-1, ways.ep), mesh_dim_names=("rest", "ep"))
    return dense, sparse["ep"]


def place(module, name, mesh, placement):
    weight = getattr(module, name)
    split = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
    setattr(module, name, nn.Parameter(split, weight.requires_grad))


def replicated(x, mesh):
    return DTensor.from_local(x, mesh, [Replicate()])


class Gated(nn.Module):
    """It is split by hand, with its gate and its values in one matrix."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.fused = nn.Parameter(torch.empty(2 * GATED, WIDTH))
        self.back = nn.Parameter(torch.empty(WIDTH, GATED))
        self.mesh = None

    def split(self, mesh):
        self.mesh = mesh
        place(self, "scale", mesh, Replicate())
        place(self, "fused", mesh, _StridedShard(0, split_factor=2))
        place(self, "back", mesh, Shard(1))

    def forward(self, x):
        scale, fused, back = self.scale, self.fused, self.back
        if self.mesh:
            x = replicated(x, self.mesh).to_local(grad_placements=[Partial()])
            scale = scale.to_local(grad_placements=[Partial()])
            fused, back = fused.to_local(), back.to_local()
        gate, values = ((x * scale) @ fused.T).unflatten(-1, (2, -1)).unbind(-2)
        y = (gelu(gate) * values) @ back.T
        return DTensor.from_local(y, self.mesh, [Partial()]).full_tensor() if self.mesh else y


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.back), None, None, None


class Experts(nn.Module):
    """No token goes to the last expert. Of 4 ranks, the third has only that and the last none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS - 1, bias=False)
        self.stack = nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH))
        self.mesh = self.tp = None

    def split(self, mesh, tp):
        self.mesh, self.tp = mesh, tp
        place(self, "stack", mesh, Shard(0))

    def forward(self, x):
        rows = x.flatten(0, -2)
        share, chosen = self.router(rows).softmax(-1).max(-1)
        y = self._dispatched(rows, chosen) if self.mesh else _through(self.stack, rows, chosen)
        return (y * share[:, None]).view_as(x)

    def _dispatched(self, rows, chosen):
        # Ranks that read the same data divide its tokens, so that each is sent once.
        whole = replicated(rows, self.tp)
        rows = whole.redistribute(placements=[Shard(0)]).to_local()
        chosen = replicated(chosen, self.tp).redistribute(placements=[Shard(0)]).to_local()
        each, group, order = (
            -(-EXPERTS // self.mesh.size()),
            self.mesh.get_group(),
            chosen.argsort(),
        )
        ones = [1] * self.mesh.size()
        sent = (chosen // each).bincount(minlength=len(ones))
        counts = sent.tolist(), AllToAll.apply(sent, ones, ones, group).tolist()
        y = AllToAll.apply(rows[order], *counts, group)
        own = AllToAll.apply(chosen[order] % each, *counts, group)
        if len(y):
            y = _through(self.stack.to_local(), y, own)
        y = AllToAll.apply(y, *counts[::-1], group)[order.argsort()]
        placed = DTensor.from_local(y, self.tp, [Shard(0)], shape=whole.shape, stride=(WIDTH, 1))
        return placed.full_tensor()


def _through(stack, rows, chosen):
    return (stack[chosen] @ rows[:, :, None]).squeeze(-1)


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gated = Gated()
        self.experts = Experts() if experts else None
        self.mesh = None

    def split(self, mesh):
        self.mesh = mesh
        plan = {
            "norm": parallel.SequenceParallel(),
            "up": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
            "down": parallel.RowwiseParallel(),
        }
        parallel.parallelize_module(self, mesh, plan, src_data_rank=None)
        self.gated.split(mesh)

    def forward(self, x):
        x = x + self.down(gelu(self.up(self.norm(replicated(x, self.mesh) if self.mesh else x))))
        x = x + self.gated(x)
        return x + self.experts(x) if self.experts else x


class Net(nn.Module):
    """The embedding stays a plain tensor. With `tie`, the head is that too."""

    def __init__(self, experts=False, tie=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(i): Block(experts) for i in range(DEPTH)})
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.tied = []
        if tie:
            self.head.weight = self.embed.weight
        if not self.head.weight.is_meta:
            fill(self)

    def split(self, ways):
        mesh, ep = meshes(ways)
        for block in self.blocks.values():
            if ways.tp > 1:
                block.split(mesh["tp"])
            if ways.ep > 1:
                block.experts.split(ep, mesh["tp"])
        if ways.pp > 1:
            self.tied = [self.head.weight] if self.head.weight is self.embed.weight else []
            del self.blocks[str(1 - mesh.get_local_rank("pp"))]
            setattr(self, "embed" if "1" in self.blocks else "head", None)
        return self

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def batch(numbers):
    """Returns the tokens and targets of these micro-batches."""
    seeds = (torch.Generator().manual_seed(number) for number in numbers)
    return torch.cat([torch.randint(VOCABULARY, (2, 2, LENGTH), generator=s) for s in seeds], 1)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Run:
    """Without `ways`, this is the whole model on each of the context's ranks."""

    def __init__(self, ctx, rule, ways=None, model=None, window=4, schedule="1F1B", **options):
        self.model = model = Net() if model is None else model
        self.window, self.dealt, self.schedule = window, 0, None
        self.column, self.width = ctx.rank, ctx.size
        if ways:
            mesh, _ = meshes(ways)
            model.split(ways)
            self.column, self.width = mesh.get_local_rank("dp"), ways.dp
            options = {"group": mesh["dp"]} | options
        if ways and ways.pp > 1:
            options |= {"model_group": mesh["pp"], "tied": model.tied}
        self.count = window // self.width
        self.opt = ctx.shard(model, rule(ctx.optim, model), **{"bucket_size": 512} | options)
        if ways and ways.pp > 1:
            place = mesh.get_local_rank("pp"), ways.pp, torch.device("cpu")
            stage = pipelining.PipelineStage(model, *place, group=mesh.get_group("pp"))
            kind = getattr(pipelining, f"Schedule{schedule}")
            self.schedule = kind(stage, self.count, self.loss, scale_grads=False)

    def loss(self, logits, targets):
        return self.opt.scale(cross_entropy(logits.flatten(0, 1).float(), targets.flatten()))

    def backward(self):
        first, self.dealt = self.dealt, self.dealt + self.window
        numbers = range(first + self.column, self.dealt, self.width)
        if self.schedule:
            tokens, targets = batch(numbers)
            inputs = [tokens] if self.model.embed else []
            self.schedule.step(*inputs, target=targets if self.model.head else None)
            return
        for tokens, targets in (batch([number]) for number in numbers):
            self.loss(self.model(tokens), targets).backward()

    def step(self):
        self.opt.step(micro_batches=self.count)
        self.opt.zero_grad()

    def train(self, steps=3):
        for _ in range(steps):
            self.backward()
            self.step()
        return self

    def result(self):
        """Returns the whole masters, once the model's own weights are seen to be those."""
        masters = self.opt.full_parameters()
        for name, weight in self.model.named_parameters():
            assert torch.equal(whole(weight), masters[name].to(weight.dtype)), name
        return masters


def train(ctx, rule, ways=None, steps=3, dtype=None, experts=False, tie=False, **options):
    run = Run(ctx, rule, ways, Net(experts, tie).to(dtype), **options)
    masters = run.train(steps).result()
    if ctx is not PLAIN:
        run.opt.close()
    return masters


def joined(results):
    """Ranks that have the same tensor must have the same bits of it."""
    merged = {}
    for result in results:
        for name, values in result.items():
            assert torch.equal(merged.setdefault(name, values), values), name
    return merged


def error_of(results, rule, scenario=train, experts=False, tie=False, **options):
    """Returns the distance to one unsplit process, over the distance that it has trained."""
    start = dict(Net(experts, tie).named_parameters())
    options |= {name: True for name, on in (("experts", experts), ("tie", tie)) if on}
    actual = joined(results)
    if tie and "head.weight" in actual:
        assert torch.equal(actual.pop("head.weight"), actual["embed.weight"])
    return distance(actual, scenario(PLAIN, rule, **options), start)
