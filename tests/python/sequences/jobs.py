"""The two jobs that a sequence runs on: ranks under shardwise, and one process of plain torch."""

import contextlib
import copy
import io
from dataclasses import dataclass, field

import torch

import shardwise as sw
from sequences.model import LATE, Model
from support.optimizers import Averaging, Clipping
from support.reference import Rules


class WithMethods:
    def look(self):
        """As `train()` of a schedule-free optimizer that is training already."""

    def halve_gradients(self):
        for _, p in self.stepped():
            p.grad.data.mul_(0.5)

    def clear_gradients(self):
        self.zero_grad()

    def zero_gradients(self):
        self.zero_grad(set_to_none=False)

    @torch.no_grad()
    def shrink_those_with_gradients(self):
        for _, p in self.stepped():
            p.mul_(0.75)


class PerTensor(WithMethods, Averaging):
    pass


class AcrossTensors(WithMethods, Clipping):
    def swap(self):
        pass


# A large eps keeps a sum that nearly cancels from deciding the sign of a whole step.
OPTIMIZERS = {
    "AdamW": lambda optim, p: torch.optim.AdamW(p, lr=0.02, eps=1e-3, weight_decay=0.1),
    "SGD": lambda optim, p: torch.optim.SGD(p, lr=0.3, momentum=0.9, weight_decay=0.05),
    "Lars": lambda optim, p: optim.Lars(p, lr=2.0, momentum=0.9, weight_decay=0.05),
    "Adagrad": lambda optim, p: optim.Adagrad(p, lr=0.05, eps=1e-3, weight_decay=0.05),
    "RMSprop": lambda optim, p: torch.optim.RMSprop(p, lr=0.01, eps=1e-2, weight_decay=0.05),
    "PerTensor": lambda optim, p: PerTensor(p, lr=0.05),
    "AcrossTensors": lambda optim, p: AcrossTensors(p, lr=0.3),
}
LISTS = {"AdamW, SGD": ("AdamW", "SGD"), "PerTensor, AdamW": ("PerTensor", "AdamW")}


class PlainList:
    """What a script does with two plain optimizers, of which the first has one group."""

    def __init__(self, optimizers):
        self.optimizers, self.add_param_group = optimizers, optimizers[-1].add_param_group

    @property
    def param_groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def __getattr__(self, method):
        return lambda *arguments: [getattr(o, method)(*arguments) for o in self.optimizers]

    def load_state_dict(self, states):
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


@dataclass(frozen=True)
class Setup:
    ranks: int
    optimizer: str
    dtypes: tuple[torch.dtype, ...]
    frozen: tuple[int, ...] = ()
    clip_norm: float | None = None
    options: dict = field(default_factory=dict)


class Job:
    """`seen` is all that the script has read, as pairs of a label and tensors by name."""

    def __init__(self, setup, masters):
        self.setup, self.seen, self.has_late_group = setup, [], False
        self.model = Model(setup.dtypes, masters=masters)
        for number in setup.frozen:
            self.model.blocks[number].requires_grad_(False)

    def new_optimizer(self, optim):
        late = list(self.model.blocks[LATE].parameters())
        early = [p for p in self.model.parameters() if not any(p is q for q in late)]
        groups = [{"params": early[:3]}, {"params": early[3:]}]
        groups += [{"params": late}] if self.has_late_group else []
        if names := LISTS.get(self.setup.optimizer):
            return [
                OPTIMIZERS[names[0]](optim, groups[:1]),
                OPTIMIZERS[names[1]](optim, groups[1:]),
            ]
        return OPTIMIZERS[self.setup.optimizer](optim, groups)

    def holds_gradient(self, p):
        trained = (q for group in self.opt.param_groups for q in group["params"])
        return p.grad is not None and any(p is q for q in trained)


class Plain(Job):
    """Runs every rank's micro-batches. It departs from torch in one documented way: `step` consumes
    the gradients, so one that is never cleared counts for nothing afterwards."""

    def __init__(self, setup):
        super().__init__(setup, masters=True)
        self.ranks = range(setup.ranks)
        self.opt = self.new_optimizer(Rules())
        self.opt = self.original = PlainList(self.opt) if setup.optimizer in LISTS else self.opt
        # Here p.grad is the ranks' sum, and not their mean.
        self.scale, self.gradient_unit = 1, setup.ranks
        # A consumed gradient is all zeros, at this version.
        self._consumed = {}

    def backward(self, batch):
        self.model(batch).backward()

    def no_sync(self):
        return contextlib.nullcontext()

    gathered = no_sync

    def _with_gradients(self):
        trained = [p for group in self.opt.param_groups for p in group["params"]]
        return [p for p in trained if p.grad is not None and not self.is_consumed(p)]

    def full_state_dict(self):
        return copy.deepcopy(self.opt.state_dict())

    def is_consumed(self, p):
        gradient, version = self._consumed.get(p, (None, None))
        return p.grad is gradient and gradient is not None and gradient._version == version

    def step(self, micro_batches, closure=None):
        if closure:
            closure()
        fresh = self._with_gradients()
        for p in self._consumed:
            p.grad = None if self.is_consumed(p) else p.grad
        for p in fresh:
            p.grad /= sum(micro_batches)
        if all(p.grad.isfinite().all() for p in fresh):
            if self.setup.clip_norm and fresh:
                torch.nn.utils.clip_grad_norm_(fresh, self.setup.clip_norm)
            self.opt.step()
        for p in fresh:
            p.grad = torch.zeros_like(p)
        self._consumed = {p: (p.grad, p.grad._version) for p in fresh}

    def as_written(self, name, values):
        """Where a write leaves a 16-bit weight as it was, its master stays too."""
        master = self.model.get_parameter(name)
        dtype = self.setup.dtypes[int(name.split(".")[1])] if "." in name else torch.float32
        return master.where(master.to(dtype) == values, values)

    def gradients(self):
        fresh = set(self._with_gradients())
        named = self.model.named_parameters()
        return {name: p.grad / self.setup.ranks for name, p in named if p in fresh}

    def masters(self):
        return {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def save(self, wait):
        self._saved = copy.deepcopy((self.model.state_dict(), self.opt.state_dict()))

    def load(self):
        weights, state = copy.deepcopy(self._saved)
        self.model.load_state_dict(weights)
        self.opt.load_state_dict(state)
        self.opt.zero_grad()

    def restart(self, route, options):
        self.model.zero_grad()


class Sharded(Job):
    def __init__(self, ctx, setup, folder):
        super().__init__(setup, masters=False)
        self.ctx, self.ranks, self.folder = ctx, [ctx.rank], folder
        self.gradient_unit = 1
        self.scale = 128 if torch.float16 in setup.dtypes else 1
        self._shard(self.new_optimizer(sw.optim), setup.options)

    def _shard(self, optimizer, options):
        options = {"clip_norm": self.setup.clip_norm, **options}
        if self.scale != 1:
            options["loss_scale"] = self.scale
        if "disk" in (options.get("offload"), options.get("offload_weights")):
            options["offload_dir"] = self.folder
        self.opt = sw.shard(
            self.model, optimizer, group=self.ctx.group, verbose=False, timeout=20, **options
        )
        self.original, self.full_state_dict = self.opt.unwrapped, self.opt.full_state_dict
        self.ctx.callback(self.opt.close, keep_weights=False)
        self.no_sync, self.gathered = self.opt.no_sync, self.opt.gathered

    def backward(self, batch):
        self.opt.scale(self.model(batch)).backward()

    def step(self, micro_batches, closure=None):
        self.opt.step(closure, micro_batches=micro_batches[self.ctx.rank])

    def as_written(self, name, values):
        return values.to(self.model.get_parameter(name).dtype)

    def gradients(self):
        return self.opt.full_gradients()

    def masters(self):
        return self.opt.full_parameters()

    def save(self, wait):
        self.opt.save(self.folder / "kept", wait=wait)

    def load(self):
        self.opt.load(self.folder / "kept")

    def restart(self, route, options):
        """As a new process would, with a model from another seed."""
        if route == "checkpoint":
            self.opt.save(self.folder / "restart")
        else:
            self.opt.full_parameters()  # A rank's extra backward pass waits for such a call.
            file = io.BytesIO()
            with self.opt.gathered():
                weights = copy.deepcopy(self.model.state_dict())
            torch.save(self.full_state_dict() if route == "full" else self.opt.state_dict(), file)
            state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.opt.close(keep_weights=False)
        old, self.model = self.model, Model(self.setup.dtypes, seed=1)
        for p, before in zip(self.model.parameters(), old.parameters(), strict=True):
            p.requires_grad_(before.requires_grad)
        optimizer = self.new_optimizer(sw.optim)
        if route != "checkpoint":
            self.model.load_state_dict(weights)
        if route == "state_dict, then shard":
            optimizer.load_state_dict(state)
        self._shard(optimizer, options)
        if route == "checkpoint":
            self.opt.load(self.folder / "restart")
        elif route != "state_dict, then shard":
            self._load_on_all_or_none(state)

    def _load_on_all_or_none(self, state):
        """`load_state_dict` does not communicate, so it may refuse on some ranks only."""
        refusals, mine = [None] * self.ctx.size, None
        try:
            self.opt.load_state_dict(state)
        except sw.InvalidInput as refusal:
            mine = refusal
        torch.distributed.all_gather_object(refusals, mine, group=self.ctx.group)
        for refusal in filter(None, refusals):
            raise refusal
