"""What a script does. Each call runs as it is on both kinds of job."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass

import torch

from sequences.model import LATE, Batch, coarse

call = dataclass(frozen=True)

ARRAYS = {"exp_avg", "momentum_buffer", "square_avg", "velocity"}


@call
class Backward:
    batches: tuple[tuple[Batch, ...], ...]  # By rank.
    no_sync: bool = False

    def __call__(self, job):
        with job.no_sync() if self.no_sync else contextlib.nullcontext():
            for rank in job.ranks:
                for batch in self.batches[rank]:
                    job.backward(batch)


@call
class Step:
    micro_batches: tuple[int, ...]  # By rank.

    def __call__(self, job):
        job.step(self.micro_batches)


@call
class StepWithClosure:
    calls: tuple
    micro_batches: tuple[int, ...]

    def __call__(self, job):
        def closure():
            for inner in self.calls:
                inner(job)

        job.step(self.micro_batches, closure)


@call
class Move:
    def __call__(self, job):
        job.model.to("cpu")


@call
class ZeroGrad:
    on: str
    set_to_none: bool

    def __call__(self, job):
        targets = {"opt": job.opt, "original": job.original, "model": job.model}
        (targets | {"block": job.model.blocks[1]})[self.on].zero_grad(self.set_to_none)


@call
class EditGradient:
    name: str
    how: str

    def __call__(self, job):
        p = job.model.get_parameter(self.name)
        if self.how == "clear":
            p.grad = None
        elif self.how == "assign":
            p.grad = torch.empty_like(p).copy_(coarse(p.shape, 7) * job.scale * len(job.ranks))
        elif self.how == "halve" and p.grad is not None:
            p.grad.data.mul_(0.5)
        elif self.how == "mask" and job.holds_gradient(p):
            p.grad[1:3] = 0


@call
class Clip:
    order: float | None  # None clips the values.
    part: slice

    def __call__(self, job):
        held = [p for p in list(job.model.parameters())[self.part] if job.holds_gradient(p)]
        if held and self.order is None:
            torch.nn.utils.clip_grad_value_(held, 0.03 * job.gradient_unit)
        elif held:
            torch.nn.utils.clip_grad_norm_(held, 0.2 * job.gradient_unit, self.order)


@call
class LogNorms:
    on_rank_0_only: bool

    def __call__(self, job):
        if 0 in job.ranks or not self.on_rank_0_only:
            named = job.model.named_parameters()
            norms = {
                n: p.grad.norm() / job.gradient_unit for n, p in named if job.holds_gradient(p)
            }
            job.seen.append(("norms", {name: norm for name, norm in norms.items() if norm != 0}))
        else:
            job.seen.append(None)


@call
class ReadState:
    def __call__(self, job):
        states = job.full_state_dict()["state"]
        arrays = {(n, k): v for n, state in states.items() for k, v in state.items() if k in ARRAYS}
        job.seen.append(("state", arrays))


@call
class Freeze:
    name: str
    frozen: bool

    def __call__(self, job):
        job.model.get_parameter(self.name).requires_grad_(not self.frozen)


@call
class AddGroup:
    def __call__(self, job):
        job.opt.add_param_group({"params": list(job.model.blocks[LATE].parameters()), "lr": 0.01})
        job.has_late_group = True


@call
class SetRate:
    group: int
    factor: float

    def __call__(self, job):
        job.opt.param_groups[self.group]["lr"] *= self.factor


@call
class EditWeight:
    name: str
    how: str
    in_gathered: bool = True

    def __call__(self, job):
        p = job.model.get_parameter(self.name)
        with job.gathered() if self.in_gathered else contextlib.nullcontext(), torch.no_grad():
            values = job.as_written(self.name, 1 + coarse(p.shape, 3))
            if self.how == "in place":
                p[:2] = values[:2]
            elif self.how == "through data":
                p.data[:2] = values[:2]
            elif self.how == "assign data":
                p.data = values
            else:
                job.model.load_state_dict({self.name: values}, strict=False)


@call
class EditState:
    how: str

    def __call__(self, job):
        state = job.opt.state
        if self.how == "clear":
            state.clear()
        elif self.how == "replace":
            job.original.state = defaultdict(dict)
        elif self.how == "pop":
            state.pop(job.model.blocks[0].weight, None)
        for entry in state.values():
            for key in entry.keys() & ARRAYS:
                if self.how == "zero":
                    entry[key].zero_()
                elif self.how == "assign":
                    entry[key] = torch.zeros_like(entry[key]) + 0.25
                elif self.how == "add":
                    entry[key].add_(0.125)


@call
class Method:
    name: str

    def __call__(self, job):
        getattr(job.opt, self.name)()


@call
class Evaluate:
    batch: Batch

    def __call__(self, job):
        with torch.no_grad():
            job.seen.append(("loss", {"loss": job.model(self.batch)}))


@call
class ReadGradients:
    def __call__(self, job):
        job.seen.append(("gradients", job.gradients()))


@call
class ReadWeights:
    def __call__(self, job):
        job.seen.append(("weights", job.masters()))


@call
class Save:
    wait: bool = True

    def __call__(self, job):
        job.save(self.wait)


@call
class Load:
    def __call__(self, job):
        job.load()


@call
class Restart:
    route: str
    options: dict

    def __call__(self, job):
        job.restart(self.route, self.options)
