"""Layers that are split as in Megatron train as the unsplit ones do in plain PyTorch."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear, mse_loss

import shardwise as sw
import shardwise.deepspeed as deepspeed
from shardwise.deepspeed.runtime.pipe import topology
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.engines import ADAMW, SGD, config, start
from support.models import fill

WIDTH, HIDDEN, ROWS, WINDOW, STEPS, CLIP = 6, 8, 2, 4, 3, 0.2
LAMB = {"type": "Lamb", "params": {"lr": 0.02}}
MUON = {"type": "Muon", "params": {"lr": 0.02}}
# These are the dimension and the stride of each split. The gates and the values lie in one matrix.
SPLITS = {"up": (0, 2), "down": (1, 1)}


class SumOver(torch.autograd.Function):
    """Sums over a group, either in the forward pass or in the backward pass."""

    @staticmethod
    def forward(ctx, x, group, is_forward):
        ctx.group, ctx.is_forward = group, is_forward
        return summed(x, group) if is_forward else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.is_forward else summed(gradient, ctx.group), None, None


def summed(x, group):
    x = x.clone()
    if group is not None:
        dist.all_reduce(x, group=group)
    return x


def part_of(whole, dim, stride, group):
    return torch.cat(whole.chunk(stride * group.size(), dim)[group.rank() :: group.size()], dim)


class Gated(nn.Module):
    def __init__(self, seed, group=None, mark="tensor_model_parallel"):
        super().__init__()
        self.up = nn.Parameter(torch.empty(2 * HIDDEN, WIDTH))
        self.down = nn.Parameter(torch.empty(WIDTH, HIDDEN))
        self.bias, self.group = nn.Parameter(torch.empty(WIDTH)), group
        fill(self, seed)
        for name, (dim, stride) in SPLITS.items() if group else ():
            part = nn.Parameter(part_of(getattr(self, name).detach(), dim, stride, group))
            vars(part).update({mark: True, "partition_dim": dim, "partition_stride": stride})
            setattr(self, name, part)

    def forward(self, x):
        gates, values = linear(SumOver.apply(x, self.group, False), self.up).chunk(2, -1)
        mixed = linear(gates.sigmoid() * values, self.down)
        return x + SumOver.apply(mixed, self.group, True) + self.bias


def network(group=None, **options):
    return nn.Sequential(Gated(1, group, **options), Gated(2, group, **options))


def micro_batch(number):
    return tuple(torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(number)))


def plain(steps=STEPS, kind=SGD):
    """Returns the gradients' norms and the last weights."""
    model, norms = network(), []
    optimizer = getattr(torch.optim, kind["type"])(model.parameters(), **kind["params"])
    for step in range(steps):
        for inputs, labels in map(micro_batch, range(step * WINDOW, (step + 1) * WINDOW)):
            (mse_loss(model(inputs), labels) / WINDOW).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms, model.state_dict()


def settings(stage=1, **sections):
    sizes = {"train_batch_size": WINDOW * ROWS, "train_micro_batch_size_per_gpu": ROWS}
    return config(stage, **sizes | {"gradient_clipping": CLIP} | sections)


def mpu_of(size, getter="get_tensor_model_parallel_group"):
    grid = topology.PipelineParallelGrid(topology.PipeModelDataParallelTopology(1, size, 4 // size))
    getters = {"get_data_parallel_group": grid.get_data_parallel_group}
    return SimpleNamespace(**getters | {getter: grid.get_slice_parallel_group})


def split(ctx, size, document, stages=None, **arguments):
    if stages is None:
        mpu = mpu_of(size)
        model = network(mpu.get_tensor_model_parallel_group())
        return start(ctx, document, model, mpu=mpu, **arguments)
    places = topology.PipeModelDataParallelTopology(stages, size, 4 // size // stages)
    layers = network(topology.PipelineParallelGrid(places).get_slice_parallel_group())
    return start(ctx, document, deepspeed.PipelineModule(layers, None, places, mse_loss))


def trained(engine, steps=STEPS):
    first, norms = engine.global_samples // ROWS + engine.data_parallel_group.rank(), []
    batches = map(micro_batch, range(first, first + steps * WINDOW, engine.dp_world_size))
    for _ in range(steps):
        if isinstance(engine, deepspeed.PipelineEngine):
            engine.train_batch(batches)
        else:
            for _ in range(engine.gradient_accumulation_steps()):
                inputs, labels = next(batches)
                engine.backward(mse_loss(engine(inputs), labels))
                engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms, engine.optimizer.full_parameters()


def train(ctx, *args):
    return trained(split(ctx, *args))


def assert_same_run(outcomes, expected):
    whole = {name: weight for _, weights in outcomes for name, weight in weights.items()}
    for norms, weights in outcomes:
        assert norms == pytest.approx(expected[0], rel=TOLERANCE)
        assert_same_bits(weights, {name: whole[name] for name in weights})
    assert distance(whole, expected[1], network().state_dict()) < TOLERANCE


@pytest.mark.parametrize(("size", "stage"), [(2, 0), (2, 1), (2, 2), (2, 3), (4, 1)])
def test_it_trains_and_clips_as_the_unsplit_model(four_ranks, size, stage):
    expected = plain()
    assert min(expected[0]) > CLIP
    assert_same_run(four_ranks.run(4, train, size, settings(stage)), expected)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_pipeline_may_have_a_model_axis(four_ranks, stage):
    assert_same_run(four_ranks.run(4, train, 2, settings(stage), 2), plain())


@pytest.mark.parametrize("optimizer", [LAMB, MUON], ids=["lamb", "muon"])
def test_an_optimizer_sees_whole_tensors(four_ranks, optimizer):
    document = settings(2, optimizer=optimizer)
    unsplit = four_ranks.run(4, train, 1, document)[0]
    assert_same_run(four_ranks.run(4, train, 2, document), unsplit)


def _train_with_old_names(ctx):
    mpu = mpu_of(2, "get_model_parallel_group")
    model = network(mpu.get_model_parallel_group(), mark="model_parallel")
    return trained(start(ctx, settings(), model, mpu=mpu))


def test_the_names_of_the_first_megatron_work_too(four_ranks):
    assert_same_run(four_ranks.run(4, _train_with_old_names), plain())


def _count(ctx):
    engine = split(ctx, 2, settings(), training_data=torch.arange(8))
    values = deepspeed.DeepSpeedConfig(settings(), mpu=engine.mpu)
    assert (values.world_size, values.gradient_accumulation_steps) == (2, WINDOW // 2)
    assert (engine.world_size, engine.dp_world_size, engine.mp_world_size) == (4, 2, 2)
    assert engine.get_batch_info() == (WINDOW * ROWS, ROWS, WINDOW // 2)
    trained(engine, 1)
    assert engine.global_samples == WINDOW * ROWS
    return torch.cat(list(engine.training_dataloader)).tolist()


def test_samples_are_divided_among_the_data_parallel_ranks(four_ranks):
    first, its_peer, second, other_peer = four_ranks.run(4, _count)
    assert (first, second) == (its_peer, other_peer)
    assert sorted(first + second) == list(range(8))


def _resume(ctx, folder, saving, loading):
    first, second, third = (
        split(ctx, size, settings(stage, optimizer=ADAMW), stages)
        for size, stage, stages in (saving, loading, loading)
    )
    norms, saved = trained(first, 2)
    first.save_checkpoint(folder)
    first.save_16bit_model(folder)
    second.load_checkpoint(folder)
    third.load_checkpoint(folder, load_module_only=True)
    more, last = trained(second, 2)
    return (norms + more, last), saved, third.optimizer.full_parameters()


@pytest.mark.parametrize(
    ("saving", "loading"),
    [((2, 1, None), (4, 2, None)), ((2, 3, None), (2, 0, 2)), ((2, 2, 2), (2, 3, None))],
)
def test_a_checkpoint_loads_on_another_size(four_ranks, tmp_path, saving, loading):
    runs, saved, loaded = zip(*four_ranks.run(4, _resume, tmp_path, saving, loading), strict=True)
    assert_same_run(runs, plain(4, ADAMW))
    assert_same_bits(loaded[0] | loaded[3], saved[0] | saved[3])
    assert_same_bits(torch.load(tmp_path / "pytorch_model.bin"), saved[0] | saved[3])


def _read_slices(ctx, stage):
    engine, whole = split(ctx, 2, settings(stage, optimizer=ADAMW)), network()
    group, (inputs, labels) = engine.mpu.get_tensor_model_parallel_group(), micro_batch(0)
    optimizer = torch.optim.AdamW(whole.parameters(), **ADAMW["params"])
    ours, theirs, utils = engine.module[0].up, whole[0].up, deepspeed.utils

    def assert_is_slice(actual, expected):
        torch.testing.assert_close(actual, part_of(expected, *SPLITS["up"], group))

    engine.set_train_batch_size(2 * ROWS)
    engine.backward(mse_loss(engine(inputs), labels))
    mse_loss(whole(inputs), labels).backward()
    assert_is_slice(utils.safe_get_full_grad(ours), theirs.grad)
    engine.step()
    nn.utils.clip_grad_norm_(whole.parameters(), CLIP)
    optimizer.step()
    assert_is_slice(utils.safe_get_full_fp32_param(ours), theirs)
    moment = utils.safe_get_full_optimizer_state(ours, "exp_avg")
    assert_is_slice(moment, optimizer.state[theirs]["exp_avg"])

    with deepspeed.zero.GatheredParameters(ours, modifier_rank=1), torch.no_grad():
        ours.fill_(ctx.rank)
    assert utils.safe_get_full_fp32_param(ours).unique().tolist() == [2 + group.rank()]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_script_reads_and_edits_its_own_slices(four_ranks, stage):
    four_ranks.run(4, _read_slices, stage)


def _edit_a_marked_parameter_without_an_mpu(ctx):
    model = nn.Linear(3, 2)
    model.weight.tensor_model_parallel = True
    with deepspeed.zero.GatheredParameters(model.weight, modifier_rank=1), torch.no_grad():
        model.weight.fill_(ctx.rank)
    return start(ctx, settings(), model).module.weight.unique().tolist()


def test_marks_mean_nothing_without_an_mpu(four_ranks):
    assert four_ranks.run(4, _edit_a_marked_parameter_without_an_mpu) == [[1.0]] * 4


def _refusals(ctx):
    def refused(call, *args, **kwargs):
        return message_of(sw.InvalidInput, call, *args, **kwargs)

    def marked(**marks):
        model = network(mpu.get_tensor_model_parallel_group())
        vars(model[0].up).update(marks if ctx.rank == 1 else {})
        return refused(start, ctx, settings(), model, mpu=mpu)

    def edited_early():
        model = network(mpu.get_tensor_model_parallel_group())
        with deepspeed.zero.GatheredParameters(model[0].up, modifier_rank=0):
            pass
        return refused(start, ctx, settings(), model, mpu=mpu)

    mpu, weight = mpu_of(2), split(ctx, 2, settings()).module[0].up
    too_few = copy.copy(mpu)
    too_few.get_tensor_model_parallel_group = mpu_of(1).get_tensor_model_parallel_group
    return {
        "partition_dim is -1": marked(partition_dim=-1),
        "partition_dim is None": marked(partition_dim=None),
        "marked sequence_parallel": marked(sequence_parallel=True),
        "need a PipelineModule": refused(start, ctx, settings(), network(), mpu=too_few),
        "zero.Init shards over all ranks": refused(deepspeed.zero.Init, mpu=mpu),
        "partition_activations": refused(
            deepspeed.checkpointing.configure, mpu, partition_activations=True
        ),
        "before initialize()": edited_early(),
        "safe_set_full_fp32_param cannot": refused(
            deepspeed.utils.safe_set_full_fp32_param, weight, weight
        ),
        "safe_get_local_grad cannot": refused(deepspeed.utils.safe_get_local_grad, weight),
        "mesh_device": refused(deepspeed.DeepSpeedConfig, settings(), mesh_device=object()),
    }


def test_what_is_not_supported_is_refused_on_every_rank(four_ranks):
    for messages in four_ranks.run(4, _refusals):
        assert {cause: text for cause, text in messages.items() if cause not in text} == {}
