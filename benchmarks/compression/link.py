"""Time to Adam's final loss, between 2 hosts on a link of 100 Mbit/s each way."""

from dataclasses import replace
from functools import partial

from benchmarks.compression.training import (
    CONTENDERS,
    Curve,
    sharded,
    train,
    use_fp16,
    use_power_sgd,
    with_ddp,
)
from benchmarks.hosts import run_on_two_hosts

# A sixth of the demo's batch. Compression can only save the time that goes into communication, and
# at the demo's own batch, computing takes over a third of DDP's step.
_BATCH_SIZE = 4
# Lossy methods get a longer schedule, and count as done when they first reach DDP's final loss.
_STEPS, _POWER_SGD_STEPS, _OUR_STEPS = 600, 750, 680
_BASELINE = "DDP"
_OURS = "0/1 Adam"
_TARGET = 1 / 4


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
    # This was chosen by loss and bytes alone, on a link without a limit.
    schedule = {"var_freeze_step": 90, "var_update_scaler": 128, "local_step_scaler": 1000}
    return {
        _BASELINE: run(adam, partial(with_ddp, None)),
        "DDP, fp16 hook": run(adam, partial(with_ddp, use_fp16)),
        "DDP, PowerSGD": run(adam, partial(with_ddp, use_power_sgd), steps=_POWER_SGD_STEPS),
        _OURS: run(
            replace(ours, options={**ours.options, **schedule}),
            partial(sharded, exchange_bits=8),
            steps=_OUR_STEPS,
        ),
    }
