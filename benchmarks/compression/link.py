"""Time to Adam's final loss, between 2 hosts on a link of 100 Mbit/s each way."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.optim import Optimizer

from benchmarks.compression.training import CONTENDERS, Curve, Loss, train
from benchmarks.hosts import run_on_two_hosts
from shardwise.demo.settings import CLIP_NORM

# A sixth of the demo's batch. Compression can only save the time that goes into communication, and
# at the demo's own batch, computing takes over a third of DDP's step.
_BATCH_SIZE = 4
# Lossy methods get a longer schedule, and count as done when they first reach DDP's final loss.
_STEPS, _LOSSY_STEPS = 600, 750
_BASELINE = "DDP"
_OURS = "0/1 Adam"
_TARGET = 1 / 3


def run() -> None:
    curves = run_on_two_hosts(_train_all, rate="100mbit")[0]
    goal, whole = curves[_BASELINE].losses[-1], curves[_BASELINE].seconds[-1]
    for name, curve in curves.items():
        times = [t for t, loss in zip(curve.seconds, curve.losses, strict=True) if loss <= goal]
        reached = f"{times[0]:.1f} s, {times[0] / whole:.2f} of DDP's" if times else "no step"
        print(
            f"{name:16}{curve.steps[-1]} steps in {curve.seconds[-1]:.1f} s, final loss "
            f"{curve.losses[-1]:.3f}; at or below {goal:.3f} after {reached}"
        )
        if name == _OURS:
            met = bool(times) and times[0] / whole <= _TARGET
            print(f"{'':16}target {_TARGET:.2f}: {'met' if met else 'missed'}")


def _train_all() -> dict[str, Curve]:
    run = partial(train, steps=_STEPS, batch_size=_BATCH_SIZE, points=20)
    adam, ours = CONTENDERS["AdamW"], CONTENDERS[_OURS]
    schedule = {"var_freeze_step": 90, "var_update_scaler": 128, "local_step_scaler": 1000}
    return {
        _BASELINE: run(adam, partial(_with_ddp, None)),
        "DDP, fp16 hook": run(adam, partial(_with_ddp, _use_fp16)),
        "DDP, PowerSGD": run(adam, partial(_with_ddp, _use_power_sgd), steps=_LOSSY_STEPS),
        _OURS: run(replace(ours, options={**ours.options, **schedule}), steps=_LOSSY_STEPS),
    }


def _with_ddp(
    add_hook: Callable[[nn.parallel.DistributedDataParallel], None] | None,
    loss: Loss,
    optimizer: Optimizer,
) -> tuple[nn.Module, Optimizer, Callable[[], object]]:
    # PowerSGD starts collectives from callbacks, which Gloo lets overtake another bucket's.
    one_bucket = 1024 if add_hook is _use_power_sgd else None
    module = nn.parallel.DistributedDataParallel(loss, bucket_cap_mb=one_bucket)
    if add_hook:
        add_hook(module)
    return module, optimizer, lambda: nn.utils.clip_grad_norm_(loss.parameters(), CLIP_NORM)


def _use_fp16(module: nn.parallel.DistributedDataParallel) -> None:
    module.register_comm_hook(None, default_hooks.fp16_compress_hook)


def _use_power_sgd(module: nn.parallel.DistributedDataParallel) -> None:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=10)
    module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
