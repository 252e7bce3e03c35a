"""A custom optimizer with its state on disk: the same bits, and little of it in memory."""

import gc
import io
import os
import resource
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import state_tensors
from support.checks import (
    assert_close,
    assert_in_step,
    assert_same_bits,
    message_of,
    reference,
    scratch_files,
)
from support.models import Bag, fill
from support.optimizers import (
    Averaging,
    Layerwise,
    Lion,
    Own,
    PlainLookahead,
    Prepared,
    Rebinding,
    Sam,
    Simple,
)
from support.pool import Rank
from support.training import Run

SHAPES = [(40, 48)] * 12 + [(1100,), (1030, 3), (5,), (0, 8)]
LION = Own(Lion, lr=0.01)
# The kernel reads on past a tensor, by an amount that is a setting of the disk.
KERNEL_READ_AHEAD = 8 << 20


def soap(params):
    from pytorch_optimizer import SOAP

    return SOAP(params, lr=0.02, precondition_frequency=2, max_precondition_dim=64)


@pytest.fixture
def disk(tmp_path):
    return {"offload": "disk", "offload_dir": tmp_path}


def start(ctx, model, rule, **options):
    """Without the usual allowance, even these small tensors are evicted during a step."""
    if options.get("offload"):
        ctx.enter_context(mock.patch.object(core, "LEAST_RESIDENT_BYTES", 0))
    return Run(ctx, model, rule, **{"bucket_size": 6000} | options)


def store_of(opt):
    return core.CustomUpdater.of(opt._engine, 0).store()


def in_memory(opt):
    """Returns the sizes of the state's tensors that are not on disk."""
    store = store_of(opt)
    return [t.nbytes for t in state_tensors(opt.unwrapped) if not store.holds(t.data_ptr())]


def train(ctx, model, rule, steps=3, **options):
    run = start(ctx, model, rule, **options).train(steps, window=2)
    if options.get("offload") and isinstance(rule, Own):
        assert max(in_memory(run.opt), default=0) < 4096
    return run.outcome()


def assert_same_on_disk(ranks, n, disk, scenario, *args, **options):
    outcomes = ranks.run(n, scenario, *args, **options, **disk)
    assert_in_step(outcomes)
    assert_same_bits(outcomes[0].masters, ranks.run(n, scenario, *args, **options)[0].masters)
    return outcomes


@pytest.mark.parametrize(
    ("n", "stage", "dtype"),
    [
        (1, 2, torch.bfloat16),
        (2, 0, torch.float16),
        (2, 3, torch.float32),
        (3, 1, torch.float32),
        (3, 3, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", [Own(torch.optim.Adafactor, lr=0.1), Own(soap), LION], ids=repr)
def test_it_matches_torch_and_no_offload(ranks, disk, rule, n, stage, dtype):
    model = Bag(SHAPES[:-1], dtype)
    outcomes = assert_same_on_disk(ranks, n, disk, train, model, rule, stage=stage)
    assert_close(outcomes, reference(train, model, rule))


class Nested(Simple):
    """Writes its state through views that it made once, and keeps in an object in a list."""

    def direction(self, p, state, group):
        if "both" not in state:
            both = state["both"] = p.new_zeros(2, *p.shape)
            state["views"] = [SimpleNamespace(mean=both[0], square=both[1].detach())]
        views = state["views"][0]
        views.mean.lerp_(p.grad, 0.5)
        views.square.add_(p.grad**2)
        return state["both"][0] / (state["both"][1] + 1).sqrt()


class ThroughNumPy(Simple):
    def direction(self, p, state, group):
        if "sum" not in state:
            state["sum"] = torch.zeros_like(p)
            state["array"] = state["sum"].numpy()
        state["array"] += p.grad.numpy()
        return state["sum"]


class Growing(Simple):
    def direction(self, p, state, group):
        history = state.setdefault("history", p.new_zeros(0))
        history.resize_(len(history) + 1, *p.shape)[-1] = p.grad
        return history.mean(0)


def looking_ahead(params):
    return PlainLookahead(Layerwise(params), k=2)


def two_kinds(optim, model):
    return [LION.make(model.p[:6]), optim.AdamW(model.p[6:9]), Layerwise(model.p[9:])]


HABITS = {
    "rebinds-state": Own(looking_ahead),
    "rebinds-data": Own(Rebinding),
    "state-from-init": Own(Prepared),
    "views": Own(Nested),
    "numpy": Own(ThroughNumPy),
    "resizes": Own(Growing),
    "foreach": Own(torch.optim.NAdam, foreach=True),
    "list": two_kinds,
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_habits_of_optimizers(ranks, disk, habit, dtype):
    assert_same_on_disk(ranks, 2, disk, train, Bag(SHAPES, dtype), HABITS[habit])


def use_closures_and_methods(ctx, rule, **options):
    run = start(ctx, Bag(SHAPES, torch.bfloat16), rule, needs="all", **options)
    for _ in range(2):
        run.backward(2)
        run.opt.step(lambda: run.backward(2))
        run.opt.zero_grad()
        getattr(run.opt, "swap", list)()
    return run.outcome()


@pytest.mark.parametrize("rule", [Own(Sam), Own(Averaging)], ids=repr)
def test_replicated_state_closures_and_methods(ranks, disk, rule):
    assert_same_on_disk(ranks, 2, disk, use_closures_and_methods, rule, stage=3)


def edit_weights(ctx, **options):
    run = start(ctx, Bag(SHAPES, torch.bfloat16), LION, **options).train(1, 2)
    run.model.p[1].data.mul_(0.5)
    return run.train(1, 2).outcome()


def test_a_master_on_disk_follows_an_edit_of_its_weight(ranks, disk):
    assert_same_on_disk(ranks, 2, disk, edit_weights)


def test_a_weight_that_the_optimizer_replaces_stays_in_memory(disk):
    class Delayed(Simple):
        def step(self, closure=None):
            for p, new in [(p, p.data - p.grad) for _, p in self.stepped()]:
                p.data = new

    with Rank() as ctx:
        run = start(ctx, Bag(SHAPES), Own(Delayed), **disk).train(2, 2)
        assert not any(store_of(run.opt).holds(p.data_ptr()) for p in run.model.p)
        assert_close([run.outcome()], reference(train, Bag(SHAPES), Own(Delayed), steps=2))


def resume(ctx, how, folder, **options):
    make = partial(start, ctx, rule=Own(Layerwise), **options)
    first = make(Bag(SHAPES, torch.bfloat16)).train(2, 2)
    second = make(fill(Bag(SHAPES, torch.bfloat16), seed=3))
    if how == "save":
        first.opt.save(folder / "saved")
        second.opt.load(folder / "saved")
    else:
        torch.save(getattr(first.opt, how)(), file := io.BytesIO())
        second.model.load_state_dict(first.model.state_dict())
        second.opt.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert max(in_memory(second.opt), default=0) < 4096
    second.dealt = first.dealt
    return second.train(1, 2).outcome()


@pytest.mark.parametrize("how", ["save", "state_dict", "full_state_dict"])
def test_it_resumes(ranks, disk, tmp_path, how):
    [expected] = ranks.run(1, train, Bag(SHAPES, torch.bfloat16), Own(Layerwise))
    assert_same_bits(ranks.run(2, resume, how, tmp_path, **disk)[0].masters, expected.masters)


class Census(torch.overrides.TorchFunctionMode):
    """After each call, adds up the file's pages in memory, as the kernel counts them, and the
    tensors that were made since the start and are alive outside the file."""

    def __init__(self, store):
        super().__init__()
        self.store, self.peak, self.made = store, 0, weakref.WeakSet()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("zeros_like", "empty", "add", "mul", "_foreach_sqrt"):
            tensors = result if isinstance(result, tuple) else [result]
            self.made.update(tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
        if func.__name__ != "__get__":
            outside = (s.nbytes() for s in self.made if not self.store.holds(s.data_ptr()))
            self.peak = max(self.peak, self.store.resident_bytes() + sum(outside))
        return result


def cannot_evict(folder):
    """A tmpfs has nowhere to evict to."""
    return "tmpfs" in sw.shard(torch.nn.Linear(1, 1), Lion, verbose=False, **folder).describe()


@pytest.mark.parametrize(
    "rule", [LION, Own(Layerwise), Own(torch.optim.RMSprop, foreach=True)], ids=repr
)
def test_only_a_few_tensors_are_in_memory(disk, tmp_path, rule):
    if cannot_evict(disk):
        pytest.skip("the temporary folder is in memory")
    tensor, count = 1 << 20, 32
    with Rank() as ctx:
        model = Bag([(512, 512)] * count, torch.bfloat16)
        run = start(ctx, model, rule, bucket_size=None, **disk)
        with Census(store := store_of(run.opt)) as census:
            for _ in range(2):
                sum(p.sum() for p in model.p).backward()
                run.opt.step()
                assert store.resident_bytes() == 0
            run.opt.save(tmp_path / "saved")
            after_save = store.resident_bytes()
            run.opt.load(tmp_path / "saved")
        assert run.opt.memory.state >= 2 * count * tensor
    # Six in the file and four new ones, with the three that one call can add.
    assert tensor <= census.peak <= 13 * tensor + KERNEL_READ_AHEAD
    assert after_save <= 6 * tensor + KERNEL_READ_AHEAD


def test_state_outlasts_close_and_takes_the_file_with_it(disk, tmp_path):
    with Rank() as ctx:
        run = start(ctx, Bag(SHAPES), LION, **disk).train(2, 2)
        assert f"state on disk in '{tmp_path}'" in run.opt.describe()
        assert "in a file mapping" in run.opt.describe()
        lion = run.opt.unwrapped
        if (child := os.fork()) == 0:
            lion.state.clear()
            os._exit(0)
        os.waitpid(child, 0)
        run.opt.close()
        (sum(map(run.model, (4, 5))) / 2).backward()
        lion.step()
        expected = reference(train, Bag(SHAPES), LION).weights
        assert_same_bits({name: p.data for name, p in run.model.named_parameters()}, expected)
        assert (os.listdir(tmp_path), len(scratch_files(tmp_path))) == ([], 1)
        lion.state.clear()
        gc.collect()
        assert scratch_files(tmp_path) == []


def run_out_of_space(ctx, rule, dtype, **options):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if ctx.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, before[1]))
    try:
        options |= {"shared_memory": False, "bucket_size": None}
        return message_of(sw.Error, train, ctx, Bag([(1_100_000,)] * 2, dtype), rule, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [(LION, torch.bfloat16), (Own(Prepared), torch.float32), (LION, torch.float32)],
    ids=["masters", "state-from-init", "lazy-state"],
)
def test_too_little_space_on_one_rank_is_an_error_on_all(ranks, disk, rule, dtype):
    for message in ranks.run(2, run_out_of_space, rule, dtype, **disk):
        assert "on rank 1" in message and "too little space" in message


def lose_state_and_recover(ctx, dtype, **options):
    folder = options["offload_dir"]
    run = start(ctx, Bag(SHAPES, dtype), LION, **options).train(2, 2)
    run.opt.save(folder / "saved", run.dealt)
    for file in scratch_files(folder) if ctx.rank == 1 else ():
        os.truncate(file, 0)
    messages = [message_of(sw.Error, run.train), message_of(sw.Error, run.opt.step)]
    run.dealt = run.opt.load(folder / "saved")
    return run.train(1, 2).outcome(messages)


@pytest.mark.parametrize(("stage", "dtype"), [(2, torch.float32), (3, torch.bfloat16)], ids=str)
def test_a_failed_read_blocks_every_rank_until_a_load(ranks, disk, stage, dtype):
    [expected] = ranks.run(1, train, Bag(SHAPES, dtype), LION)
    # Weights on disk would be lost too, and the forward pass would fail first.
    place = disk | {"stage": stage, "offload_weights": "cpu" if stage == 3 else None}
    for outcome in ranks.run(2, lose_state_and_recover, dtype, **place):
        failed, refused = outcome.notes
        assert "on rank 1" in failed and "reading the optimizer's state" in failed
        assert "until it loads a checkpoint" in refused
        assert_same_bits(outcome.masters, expected.masters)


class Holding(Simple):
    """Has a NumPy view of one tensor, and reaches a dataset."""

    def __init__(self, params):
        super().__init__(params)
        self.table = torch.ones(1 << 14)
        self.view = np.from_dlpack(self.table)
        self.data = torch.utils.data.TensorDataset(torch.ones(1 << 14))


def test_a_dataset_and_what_numpy_points_into_stay_where_they_are(tmp_path):
    with Rank() as ctx:
        model = Bag()
        optimizer = Holding(model.parameters())
        held = optimizer.table, optimizer.data.tensors[0]
        before = [tensor.data_ptr() for tensor in held]
        opt = ctx.shard(model, optimizer, needs="tensor", offload="disk", offload_dir=tmp_path)
        model(0).backward()
        opt.step()
        assert [tensor.data_ptr() for tensor in held] == before
