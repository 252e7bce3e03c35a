"""Draws a job and a sequence of calls for it. What can be drawn depends on the calls so far."""

from dataclasses import dataclass, field, replace

import torch
from hypothesis import strategies as st

from sequences import calls
from sequences.jobs import LISTS, OPTIMIZERS, Setup
from sequences.model import BLOCKS, LATE, Batch

BUILT_IN = ("AdamW", "SGD", "Lars", "Adagrad", "AdamW, SGD")
METHODS = (
    "look",
    "swap",
    "halve_gradients",
    "clear_gradients",
    "zero_gradients",
    "shrink_those_with_gradients",
)
NAMES = ["gain", *(f"blocks.{i}.{name}" for i in range(BLOCKS) for name in ("weight", "bias"))]

# The documented refusals, by a part of their message.
UNEQUAL_DISCARDS = "discarded or rescaled different gradients"
OTHER_LAYOUT = "another layout"
NEVER_TRAINED = "frozen here from the start"

choice = st.sampled_from
blocks = st.integers(0, BLOCKS - 1)


def rarely(odds=5):
    return choice([False] * odds + [True])


@dataclass
class Sequence:
    setup: Setup
    calls: list = field(default_factory=list)
    excuses: set[str] = field(default_factory=set)
    """The refusals that these calls give cause for. Any other is a failure."""


@st.composite
def options(draw, optimizer):
    stage = draw(choice([0, 1, 2, 3]))
    return {
        "stage": stage,
        "overlap_step": draw(st.booleans()),
        "reshard_after": draw(choice(["forward", "backward", "step"][: 3 if stage == 3 else 1])),
        "offload": draw(choice([None, None, "cpu", "disk"])),
        "offload_weights": draw(choice([None, None, "cpu", "disk"][: 4 if stage == 3 else 1])),
        "bucket_size": draw(choice([384, 100_000])),
        "shared_memory": not draw(rarely()),
    }


@st.composite
def setups(draw):
    optimizer = draw(choice([*OPTIMIZERS, *LISTS]))
    dtype = draw(choice([torch.float32, torch.bfloat16, torch.float16]))
    return Setup(
        ranks=draw(choice([1, 2, 3])),
        optimizer=optimizer,
        dtypes=(dtype, dtype, draw(choice([dtype, torch.float32])), dtype),
        frozen=tuple(draw(st.sets(blocks, max_size=1))),
        clip_norm=draw(choice([None, None, 0.5])),
        options=draw(options(optimizer)),
    )


class Script:
    """Each `draw_` method appends calls, or none if its kind makes no sense at this point."""

    def __init__(self, draw, setup):
        self.draw, self.sequence = draw, Sequence(setup)
        self.setup, self.options = setup, setup.options
        self.has_late_group = self.can_load = self.has_assigned = self.has_overflowed = False
        self.was_frozen = bool(setup.frozen)
        self.frozen = {name for name in NAMES for i in setup.frozen if f".{i}." in name}
        self.seed = 0

    def add(self, call):
        self.sequence.calls.append(call)

    def excuse(self, refusal):
        if self.setup.ranks > 1:
            self.sequence.excuses.add(refusal)

    def batch(self, like=None):
        self.seed += 1
        some = st.lists(blocks, max_size=BLOCKS + 1).map(tuple)
        every = st.just(tuple(range(BLOCKS)))
        if like is None:
            order = self.draw(st.one_of(every, some))
            like = Batch(0, order, reentrant=self.draw(choice([None, None, True, False])))
        factor = torch.inf if self.draw(rarely(40)) else 1
        self.has_overflowed |= factor != 1
        return replace(like, seed=self.seed, biases=self.draw(every | some), factor=factor)

    def reaches_optimizer(self, batch):
        """A pass that reaches none of the optimizer's parameters is none, as far as it can tell."""
        used = [i for i in batch.blocks if i != LATE or self.has_late_group]
        biases = [f"blocks.{i}.bias" for i in used if i in batch.biases]
        return not self.frozen.issuperset(["gain", *biases, *(f"blocks.{i}.weight" for i in used)])

    def draw_backward(self):
        ranks = range(self.setup.ranks)
        differ = self.draw(rarely(1))
        first = None if differ else self.batch()
        counts = [1 for _ in ranks]
        if self.draw(rarely(8)):
            counts = [self.draw(st.integers(0, 2)) for _ in ranks]
            self.excuse(UNEQUAL_DISCARDS)
        batches = tuple(tuple(self.batch(first) for _ in range(count)) for count in counts)
        # A gradient that was assigned stays local on the ranks whose pass does not reach it.
        reached = {(frozenset(b.blocks), frozenset(b.biases)) for own in batches for b in own}
        if self.has_assigned and len(reached) > 1:
            self.excuse(UNEQUAL_DISCARDS)
        if len({sum(map(self.reaches_optimizer, own)) for own in batches}) > 1:
            self.excuse(UNEQUAL_DISCARDS)
        self.add(calls.Backward(batches, no_sync=self.draw(rarely(3))))

    def draw_step(self):
        self.add(calls.Step(tuple(self.draw(choice([1, 2])) for _ in range(self.setup.ranks))))

    def draw_closure(self):
        first = len(self.sequence.calls)
        self.draw_backward()
        self.draw(choice([self.draw_rate, self.draw_state_edit, self.draw_move]))()
        self.draw_step()
        *inner, step = self.sequence.calls[first:]
        self.sequence.calls[first:] = [calls.StepWithClosure(tuple(inner), step.micro_batches)]

    def draw_ordinary_iteration(self):
        """As under DDP, every rank clears its gradients first and runs one synchronised pass."""
        self.add(calls.ZeroGrad("model", set_to_none=self.draw(st.booleans())))
        for no_sync in self.draw(choice([[False], [True, False]])):
            first = self.batch()
            # The last pass reaches the optimizer on all ranks or on none.
            like = first if self.frozen else None
            batches = [self.batch(like) for _ in range(self.setup.ranks)]
            batches = [replace(b, biases=first.biases) if self.frozen else b for b in batches]
            self.add(calls.Backward(tuple((batch,) for batch in batches), no_sync))
        uses = [self.log_norms, self.clip, self.mask]
        for use in self.draw(st.lists(choice(uses), min_size=1, max_size=3)):
            use()
        self.draw_step()
        self.draw_zero_grad()

    def draw_steady_loop(self):
        """Stage 3 replays its passes after this, so whatever comes next departs from a record."""
        like = Batch(0, reentrant=self.draw(choice([None, None, True, False])))
        for _ in range(3):
            self.seed += self.setup.ranks
            seeds = range(self.seed - self.setup.ranks + 1, self.seed + 1)
            self.add(calls.ZeroGrad("model", set_to_none=True))
            self.add(calls.Backward(tuple((replace(like, seed=seed),) for seed in seeds)))
            self.add(calls.Step((1,) * self.setup.ranks))

    def log_norms(self):
        self.add(calls.LogNorms(on_rank_0_only=self.draw(st.booleans())))

    def clip(self):
        part = self.draw(choice([slice(None), slice(2, 6)]))
        order = self.draw(choice([2, 2, 1, torch.inf, None]))
        # A loss scale skips a step whose overflow a clamp has hidden, and plain torch does not.
        if order or not (self.has_overflowed and torch.float16 in self.setup.dtypes):
            self.add(calls.Clip(order, part))

    def mask(self):
        self.add(calls.EditGradient(self.draw(choice(NAMES)), "mask"))

    def draw_move(self):
        self.add(calls.Move())

    def draw_iteration(self):
        self.draw_backward()
        self.draw_step()
        if not self.draw(rarely(3)):
            self.draw_zero_grad()

    def draw_zero_grad(self):
        on = self.draw(choice(["opt", "model", "original", "block"]))
        self.add(calls.ZeroGrad(on, set_to_none=self.draw(st.booleans())))

    def draw_gradient_edit(self):
        how = self.draw(choice(["clear", "halve", "assign"]))
        self.has_assigned |= how == "assign"
        self.add(calls.EditGradient(self.draw(choice(NAMES)), how))

    def draw_freeze(self):
        self.was_frozen = True
        name, frozen = self.draw(choice(NAMES)), self.draw(st.booleans())
        (self.frozen.add if frozen else self.frozen.discard)(name)
        self.add(calls.Freeze(name, frozen))

    def draw_group(self):
        if not self.has_late_group:
            self.has_late_group, self.has_assigned, self.can_load = True, True, False
            self.add(calls.AddGroup())

    def draw_rate(self):
        self.add(calls.SetRate(self.draw(choice([0, 1])), self.draw(choice([0.5, 0]))))

    def draw_weight_edit(self):
        how = self.draw(choice(["in place", "through data", "assign data", "load_state_dict"]))
        self.add(calls.EditWeight(self.draw(choice(NAMES)), how, self.draw(rarely(3))))

    def draw_state_edit(self):
        # torch's own Adagrad cannot step without its first state, and plain lists have no `state`.
        if self.setup.optimizer not in ("Adagrad", *LISTS):
            how = self.draw(choice(["clear", "replace", "pop", "zero", "assign", "add"]))
            self.add(calls.EditState(how))

    def draw_method(self):
        if self.setup.optimizer in ("PerTensor", "AcrossTensors"):
            self.add(calls.Method(self.draw(choice(METHODS))))

    def draw_reading(self):
        state = [] if self.setup.optimizer in LISTS else [calls.ReadState()]
        self.add(self.draw(choice([calls.ReadGradients(), calls.ReadWeights(), *state])))

    def draw_evaluation(self):
        self.add(calls.Evaluate(Batch(self.seed)))

    def draw_save_or_load(self):
        loads = self.can_load and not self.draw(rarely(3))
        self.add(calls.Load() if loads else calls.Save(wait=len(self.sequence.calls) % 2 == 0))
        self.can_load = True

    def draw_restart(self):
        early = [] if self.setup.optimizer in LISTS else ["state_dict, then shard"]
        route = self.draw(choice(["checkpoint", "full", "shard, then state_dict", *early]))
        before = self.options
        if route in ("checkpoint", "full") or self.draw(rarely(2)):
            self.options = self.draw(options(self.setup.optimizer))
        if route == "full" and self.was_frozen:
            self.sequence.excuses.add(NEVER_TRAINED)
        # Ranks hold other parts under other options, or if tensors joined in another order.
        moved = before != self.options or self.was_frozen or self.has_late_group
        if "state_dict" in route and before["stage"] > 0 and moved:
            self.excuse(OTHER_LAYOUT)
        if route == "shard, then state_dict" and self.was_frozen:
            self.sequence.excuses.add(OTHER_LAYOUT)
        self.add(calls.Restart(route, self.options))


KINDS = [name for name in vars(Script) if name.startswith("draw_")]
KINDS += [
    "draw_ordinary_iteration",
    "draw_iteration",
    "draw_backward",
    "draw_zero_grad",
    "draw_method",
    "draw_step",
]


@st.composite
def sequences(draw):
    script = Script(draw, draw(setups()))
    for kind in draw(st.lists(choice(KINDS), min_size=6, max_size=20)):
        getattr(script, kind)()
    # What went wrong in a gradient or in the state shows only in the weights of later steps.
    for _ in range(2):
        script.draw_iteration()
    script.add(calls.ReadWeights())
    return script.sequence
