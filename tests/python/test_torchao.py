"""torchao's low-bit optimizers, whose state is in tensor subclasses and whose rate is a tensor."""

import pytest
import torch

from support.checks import assert_close, assert_same_bits, reference
from support.models import Bag, fill
from support.training import Run

# The first three are large enough to be quantized.
SHAPES = [(64, 128), (32, 128), (4096,), (5,)]
BYTES_PER_ELEMENT = {"AdamW8bit": 1, "AdamW4bit": 0.5, "AdamWFp8": 1}


class LowBit:
    def __init__(self, name):
        self.name = name

    def __call__(self, _optim, model):
        import torchao.optim  # Takes seconds, which collecting the tests should not.

        return getattr(torchao.optim, self.name)(model.parameters(), lr=0.02)


class Exact(Bag):
    """The mean of its gradients has no rounding, which quantizing could blow up."""

    def gradients(self, batch):
        return {name: (g * 64).round() * 6 / 64 for name, g in super().gradients(batch).items()}


def part_of_a_run(ctx, name, dtype, steps, load=None, save=None, **options):
    model = Exact(SHAPES, dtype)
    # Compiling its step would take most of a minute.
    with torch.compiler.set_stance("force_eager"):
        run = Run(ctx, fill(model, seed=3) if load else model, LowBit(name), **options)
        if load:
            run.dealt = run.opt.load(load)
        run.train(steps)
    if save:
        run.opt.save(save, run.dealt)
    return run.outcome(notes=run.opt.memory.state if save else None)


@pytest.mark.parametrize(
    ("name", "dtype", "stage"),
    [
        ("AdamW8bit", torch.float32, 2),
        ("AdamW8bit", torch.bfloat16, 3),
        ("AdamW4bit", torch.float32, 1),
        ("AdamWFp8", torch.float32, 0),
    ],
    ids=str,
)
def test_it_trains_saves_and_resumes_on_other_ranks(ranks, tmp_path, name, dtype, stage):
    saved = ranks.run(2, part_of_a_run, name, dtype, 2, save=tmp_path, stage=stage)
    resumed = ranks.run(3, part_of_a_run, name, dtype, 2, load=tmp_path)
    assert_close(resumed, reference(part_of_a_run, name, dtype, 4))
    [unbroken] = ranks.run(1, part_of_a_run, name, dtype, 4)
    assert_same_bits(resumed[0].masters, unbroken.masters)

    if dtype == torch.float32 and stage > 0:
        codes = 2 * 16384 * BYTES_PER_ELEMENT[name]
        assert codes < sum(outcome.notes for outcome in saved) < 1.25 * codes
