"""The training loop that scenarios are built from."""

from dataclasses import dataclass

import torch

from support.models import Net, Tower

WINDOW = 6  # micro-batches per step, over all ranks: 1, 2 and 3 ranks share them evenly


class Rule:
    """An optimizer's name and options. `groups` maps a model to its parameter groups."""

    def __init__(self, name, groups=None, **options):
        self.name, self.groups, self.options = name, groups, options

    def __call__(self, optim, model):
        params = self.groups(model) if self.groups else model.parameters()
        return getattr(optim, self.name)(params, **self.options)

    def __repr__(self):
        options = (f"{key}={value}".replace(" ", "") for key, value in self.options.items())
        return "-".join([self.name, *options])


# Adam and clipping both hide a gradient of the wrong size, so plain SGD is the default.
SGD = Rule("SGD", lr=0.5)
ADAMW = Rule("AdamW", lr=0.02, weight_decay=0.1)
LAMB = Rule("Lamb", lr=0.05)
LARS = Rule("Lars", lr=2.0, momentum=0.9, weight_decay=0.01, trust_coeff=0.02)
EVERY_RULE = [
    Rule("Adam", lr=0.02, weight_decay=0.01),
    ADAMW,
    Rule("SGD", lr=0.5, momentum=0.9, weight_decay=0.01),
    Rule("Adagrad", lr=0.05),
    Rule("Lion", lr=0.01, weight_decay=0.1),
    LAMB,
    LARS,
]


def weights_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


@dataclass
class Outcome:
    start: dict
    weights: dict
    masters: dict
    notes: object


class Run:
    """A model and its optimizer. Micro-batches are numbered and dealt to the ranks in turn."""

    def __init__(self, ctx, model=None, rule=SGD, **options):
        self.ctx, self.dealt = ctx, 0
        self.model = Net() if model is None else model
        self.start = weights_of(self.model)
        optimizer = rule(ctx.optim, self.model)
        # Small buckets, so that even these models fill several.
        self.opt = ctx.shard(self.model, optimizer, **{"bucket_size": 768} | options)

    def deal(self, window=WINDOW):
        """This rank's share of the next `window` micro-batches."""
        first, self.dealt = self.dealt, self.dealt + window
        return range(first + self.ctx.rank, self.dealt, self.ctx.size)

    def backward(self, window=WINDOW):
        """Runs this rank's share and returns its size."""
        batches = self.deal(window)
        for batch in batches:
            self.opt.scale(self.model(batch)).backward()
        return len(batches)

    def train(self, steps=1, window=WINDOW):
        for _ in range(steps):
            self.opt.step(micro_batches=self.backward(window))
            self.opt.zero_grad()
        return self

    def outcome(self, notes=None):
        with self.opt.gathered():
            weights = weights_of(self.model)
        masters = {name: w.float() for name, w in weights.items()} | self.opt.full_parameters()
        return Outcome(self.start, weights, masters, notes)


def train(ctx, model=None, rule=SGD, steps=4, window=WINDOW, **options):
    """The plainest scenario."""
    return Run(ctx, model, rule, **options).train(steps, window).outcome()


def resumed(ctx, rule, folder, way, **options):
    """Four bf16 steps, which stop halfway to "save", or go on from there in the `way` named."""

    def start():
        return Run(ctx, Tower(), rule, param_dtype=torch.bfloat16, **options)

    run = start()
    if way == "save":
        return run.train(2).opt.save(folder)
    if way == "load":
        run.opt.load(folder)
    elif way is None:
        run.train(2)
    else:
        state, weights = getattr(run.train(2).opt, way)(), run.outcome().weights
        run = start()
        run.opt.load_state_dict(state)
        run.model.load_state_dict(weights, strict=False)
    run.dealt = 12
    return run.train(2).outcome().masters
