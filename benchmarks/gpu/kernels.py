"""Optimizer steps on a GPU, against a device copy, torch's fused AdamW and the CPU back end."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median

import torch
from torch import nn

import shardwise as sw
from benchmarks.report import Comparison, Target
from benchmarks.timing import time_interleaved

Step = Callable[[], object]

OURS = "shardwise"
COPY = "device copy of as many bytes"
TENSORS = 16
# Launches run ahead of the device, as they do in training.
STEPS_PER_SAMPLE = 5
# Read and written per fp32 parameter. LAMB's passes read 16 and 12, and write 8 and 4.
TRAFFIC = {sw.optim.AdamW: 28, sw.optim.Lamb: 40}


def make_model(count: int, device: torch.device, dtype: torch.dtype) -> nn.ParameterList:
    size = count // TENSORS
    return nn.ParameterList(
        torch.empty(size, device=device, dtype=dtype).uniform_(-0.1, 0.1) for _ in range(TENSORS)
    )


def alone(make: Callable[..., torch.optim.Optimizer], count: int, device: torch.device) -> Step:
    model = make_model(count, device, torch.float32)
    for weight in model:
        weight.grad = torch.empty_like(weight).uniform_(-1e-3, 1e-3)
    return make(model.parameters()).step


def sharded(count: int, device: torch.device, **options: object) -> Step:
    model = make_model(count, device, torch.bfloat16)
    gradients = [torch.empty_like(weight).uniform_(-1e-3, 1e-3) for weight in model]
    opt = sw.shard(model, sw.optim.AdamW, verbose=False, **options)

    def step() -> None:
        for weight, gradient in zip(model, gradients, strict=True):
            weight.grad = gradient
        opt.step()

    return step


def device_copy(traffic: int, device: torch.device) -> Step:
    source = torch.zeros(traffic // 2, dtype=torch.uint8, device=device)
    return partial(torch.empty_like(source).copy_, source)


def time_steps(
    steps: Mapping[str, Step], device: torch.device, repeats: int
) -> dict[str, list[float]]:
    def sample(step: Step) -> None:
        for _ in range(STEPS_PER_SAMPLE):
            step()
        torch.get_device_module(device).synchronize()

    times = time_interleaved({name: partial(sample, s) for name, s in steps.items()}, repeats)
    return {name: [t / STEPS_PER_SAMPLE for t in samples] for name, samples in times.items()}


def compare(args: argparse.Namespace) -> Iterator[Comparison]:
    millions, repeats, device = args.millions, args.repeats, torch.device(args.device)
    count = millions * 10**6
    for rule, bytes_each in TRAFFIC.items():
        steps = {OURS: alone(rule, count, device), COPY: device_copy(count * bytes_each, device)}
        if rule is sw.optim.AdamW:
            steps["torch fused"] = alone(partial(torch.optim.AdamW, fused=True), count, device)
        steps["shardwise on the CPU"] = alone(rule, count, torch.device("cpu"))
        times = time_steps(steps, device, repeats)
        steps.clear()
        share = 100 * median(times[COPY]) / median(times[OURS])
        yield Comparison(
            f"{rule.__name__} step: {millions}M fp32 parameters in {TENSORS} tensors",
            "ms per step",
            times,
            [Target("Share of the copy's bandwidth", share, 85, "%")],
        )

    steps = {f"offload={o!r}": sharded(count, device, offload=o) for o in (None, "cpu")}
    yield Comparison(
        f"Sum, norm and AdamW step under shard(): {millions}M bf16 parameters",
        "ms per step",
        time_steps(steps, device, repeats),
    )
