"""A `PipelineModule` trains as the unsplit model does in plain PyTorch."""

import functools
import inspect
import itertools
import random
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import shardwise as sw
import shardwise.deepspeed as deepspeed
import test_docstrings
from shardwise._base.torch_compat import timeout_of
from shardwise.deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from shardwise.deepspeed.runtime.pipe._partition import partition
from shardwise.deepspeed.runtime.pipe.module import PipelineError
from shardwise.deepspeed.runtime.pipe.topology import PipeDataParallelTopology, ProcessTopology
from support.checks import TOLERANCE, assert_same_bits, distance, message_of
from support.engines import ADAMW, SGD, config, start
from support.models import fill

VOCABULARY, WIDTH, LENGTH, ROWS = 13, 8, 5, 2
WINDOW, STEPS, CLIP = 4, 3, 0.2


class Tokens(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, WIDTH)
        fill(self)

    def forward(self, tokens):
        """Beside the activations go integers, booleans, and floats that nothing reads."""
        return super().forward(tokens), tokens % 3, tokens > 2, torch.ones(1)


class Block(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.kinds, self.mix = nn.Embedding(3, WIDTH), nn.Linear(WIDTH, WIDTH)
        fill(self, seed)

    def forward(self, inputs):
        x, kinds, mask, unread = inputs
        return x + self.mix(x + self.kinds(kinds)).tanh() * mask[..., None], kinds, mask, unread


def head(tokens, x):
    return x @ tokens.weight.T


def loss_of(logits, labels):
    return cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def language_model():
    return [
        TiedLayerSpec("tokens", Tokens),
        LayerSpec(Block, 1),
        Block(2),
        LayerSpec(Block, seed=3),
        lambda inputs: inputs[0],
        TiedLayerSpec("tokens", Tokens, forward_fn=head),
    ]


class Unsplit(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"tokens": Tokens()})
        for index in (1, 2, 3):
            self.add_module(str(index), Block(index))

    def forward(self, tokens):
        tied, *blocks = self.children()
        x = functools.reduce(lambda x, block: block(x), blocks, tied["tokens"](tokens))
        return head(tied["tokens"], x[0])


def micro_batch(number, ragged=False):
    length = LENGTH + (number % 3 == 2 if ragged else 0)
    generator = torch.Generator().manual_seed(number)
    return tuple(torch.randint(VOCABULARY, (2, ROWS, length), generator=generator))


def stream(engine, make=micro_batch, **options):
    first = engine.global_samples // ROWS + engine.grid.get_data_parallel_rank()
    return (make(number, **options) for number in itertools.count(first, engine.dp_world_size))


def weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().float().clone() for name, p in model.named_parameters()}


def plain(model=None, make=micro_batch, loss_fn=loss_of, steps=STEPS, window=WINDOW, **options):
    """Returns the losses, the gradients' norms, the last weights and the first."""
    model = Unsplit() if model is None else model
    kind = options.pop("optimizer", SGD)
    optimizer = getattr(torch.optim, kind["type"])(model.parameters(), **kind["params"])
    first, losses, norms = weights(model), [], []
    for step in range(steps):
        batches = [make(step * window + i, **options) for i in range(window)]
        loss = sum(loss_fn(model(inputs), labels) for inputs, labels in batches) / window
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, weights(model), first


def settings(stage=1, window=WINDOW, **sections):
    sizes = {"train_batch_size": window * ROWS, "train_micro_batch_size_per_gpu": ROWS}
    return config(stage, **sizes | {"gradient_clipping": CLIP} | sections)


def piped(ctx, stages, document=None, layers=language_model, arguments=None, **options):
    options = {"loss_fn": loss_of, "partition_method": "uniform"} | options
    model = PipelineModule(layers(), stages, **options)
    return start(ctx, document or settings(), model, **arguments or {})


def trained(engine, steps=STEPS, batches=None):
    batches, losses, norms = batches or stream(engine), [], []
    for _ in range(steps):
        losses.append(engine.train_batch(batches).item())
        norms.append(engine.get_global_grad_norm())
    return losses, norms, weights(engine.module)


def train(ctx, stages, document=None, ragged=False, **options):
    engine = piped(ctx, stages, document, **options)
    return trained(engine, batches=stream(engine, ragged=ragged))


def joined(parts):
    """Ranks that have the same weight must agree on it."""
    whole = {name: weight for part in parts for name, weight in part.items()}
    for part in parts:
        assert_same_bits(part, {name: whole[name] for name in part})
    return whole


def assert_same_run(outcomes, expected, tolerance=TOLERANCE):
    losses, norms, last, first = expected
    for outcome in outcomes:
        assert outcome[0] == pytest.approx(losses, rel=tolerance)
        assert outcome[1] == pytest.approx(norms, rel=tolerance)
    assert distance(joined([outcome[2] for outcome in outcomes]), last, first) < tolerance


@pytest.mark.parametrize(("stages", "stage"), [(2, 0), (2, 1), (2, 2), (2, 3), (1, 3), (4, 2)])
def test_it_trains_and_clips_as_the_unsplit_model(four_ranks, stages, stage):
    expected = plain()
    assert min(expected[1]) > CLIP
    assert_same_run(four_ranks.run(4, train, stages, settings(stage)), expected)


def test_there_may_be_fewer_micro_batches_than_stages(four_ranks):
    assert_same_run(four_ranks.run(4, train, 4, settings(window=2)), plain(window=2))


@pytest.mark.parametrize("stage", [0, 3])
def test_shapes_may_differ_between_micro_batches_and_pipelines(four_ranks, stage):
    outcomes = four_ranks.run(4, train, 2, settings(stage, window=8), ragged=True)
    assert_same_run(outcomes, plain(window=8, ragged=True))


def test_stage_3_may_free_the_weights_after_each_layer(four_ranks):
    arguments = {"sharding": {"reshard_after": "forward"}}
    assert_same_run(four_ranks.run(4, train, 2, settings(3), arguments=arguments), plain())


def test_a_topology_may_put_a_pipeline_on_consecutive_ranks(four_ranks):
    assert_same_run(four_ranks.run(4, _train_on_transposed_grid), plain())


def _train_on_transposed_grid(ctx):
    engine = piped(ctx, None, topology=ProcessTopology(["data", "pipe"], [2, 2]))
    assert (engine.grid.data_parallel_id, engine.stage_id) == divmod(ctx.rank, 2)
    return trained(engine)


@pytest.mark.parametrize("stage", range(4))
def test_bf16_follows_fp32(four_ranks, stage):
    outcomes = four_ranks.run(4, train, 2, settings(stage, bf16={"enabled": True}))
    whole = joined([outcome[2] for outcome in outcomes])
    assert all(torch.equal(weight, weight.bfloat16().float()) for weight in whole.values())
    # A weight has 8 bits, and moves by about a tenth of its size.
    assert_same_run(outcomes, plain(), tolerance=0.05)


def _train_in_fp16(ctx, stage):
    scale = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
    engine = piped(ctx, 2, settings(stage, fp16=scale))
    before, loss_fn = weights(engine.module), engine.module.loss_fn
    if ctx.rank == 3:
        engine.module.loss_fn = lambda *pair: loss_fn(*pair) * 1e9
    batches = stream(engine)
    engine.train_batch(stream(engine))
    assert (engine.skipped_steps, engine.optimizer.cur_scale) == (1, 2**9)
    assert_same_bits(weights(engine.module), before)
    engine.module.loss_fn = loss_fn
    return trained(engine, batches=batches)


@pytest.mark.parametrize("stage", [1, 3])
def test_all_stages_skip_an_overflow_in_fp16_and_go_on(four_ranks, stage):
    assert_same_run(four_ranks.run(4, _train_in_fp16, stage), plain(), tolerance=0.01)


def _train_with_recomputation(ctx, stage, by_config):
    section = {"activation_checkpoint_interval": 2 * by_config, "stages": "auto"}
    interval = 0 if by_config else 1
    engine = piped(
        ctx, 2, settings(stage, pipeline=section), activation_checkpoint_interval=interval
    )
    block = engine.module.get_submodule("1" if engine.is_first_stage() else "3")
    engine.eval_batch(stream(engine))
    calls = []
    block.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    outcome = trained(engine)
    assert sum(calls) == 2 * STEPS * engine.micro_batches
    return outcome


@pytest.mark.parametrize(("stage", "by_config"), [(1, False), (3, True)])
def test_activation_checkpointing_recomputes_the_same(four_ranks, stage, by_config):
    assert_same_run(four_ranks.run(4, _train_with_recomputation, stage, by_config), plain())


def chain():
    """In four stages, the second has no parameter and works in place."""
    return fill(nn.Sequential(nn.Linear(3, 6), nn.ReLU(True), nn.Linear(6, 6), nn.Linear(6, 2)))


def points(number):
    values = torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(number))
    return values[:, :3], values[:, 3:]


def _train_chain(ctx, stages, stage, **options):
    engine = piped(ctx, stages, settings(stage), chain, loss_fn=mse_loss, **options)
    return trained(engine, batches=stream(engine, points))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_sequential_may_leave_a_stage_without_parameters(four_ranks, stage):
    assert_same_run(four_ranks.run(4, _train_chain, 4, stage), plain(chain(), points, mse_loss))


def test_a_reentrant_checkpoint_function_trains_the_first_layer_too(four_ranks):
    reentrant = functools.partial(checkpoint, use_reentrant=True)
    options = {"activation_checkpoint_func": reentrant, "activation_checkpoint_interval": 2}
    outcomes = four_ranks.run(4, _train_chain, 2, 1, **options)
    assert_same_run(outcomes, plain(chain(), points, mse_loss))


def _train_tokens_reentrantly(ctx):
    def reentrant(run, *inputs):
        calls.append(run)
        return checkpoint(run, *inputs, use_reentrant=True)

    calls = []
    outcome = train(ctx, 2, activation_checkpoint_func=reentrant, activation_checkpoint_interval=1)
    assert calls
    return outcome


def test_a_reentrant_checkpoint_function_trains_an_embedding_too(four_ranks):
    assert_same_run(four_ranks.run(4, _train_tokens_reentrantly), plain())


def _train_with_muon(ctx, stages):
    document = settings(optimizer={"type": "Muon", "params": {"lr": 0.02}})
    engine = piped(ctx, stages, document, chain, loss_fn=mse_loss)
    return trained(engine, batches=stream(engine, points))


def test_muon_has_the_same_groups_on_a_stage_without_matrices(four_ranks):
    unsplit = four_ranks.run(4, _train_with_muon, 1)[0]
    assert_same_run(four_ranks.run(4, _train_with_muon, 4), (*unsplit, weights(chain())))


def noisy():
    return fill(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2), nn.Tanh()))


def _train_noisy(ctx):
    engine = piped(ctx, 4, settings(), noisy, loss_fn=mse_loss)
    torch.manual_seed(0)
    return trained(engine, batches=stream(engine, points)), dict(engine.module.named_buffers())


def test_measuring_the_shapes_changes_neither_buffers_nor_random_numbers(four_ranks):
    outcomes, buffers = zip(*four_ranks.run(4, _train_noisy), strict=True)
    model = noisy()
    torch.manual_seed(0)
    assert_same_run(outcomes, plain(model, points, mse_loss))
    torch.testing.assert_close(buffers[0], dict(model.named_buffers()))


class Replacing(nn.Module):
    """It assigns new tensors to its buffers, as running means and rotary caches often do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.ones(1))
        self.register_buffer("scale", torch.zeros(()), persistent=False)
        self.is_built = False

    def forward(self, x):
        if not self.is_built:
            self.table, self.scale, self.is_built = torch.arange(3.0), torch.ones(()), True
        self.calls = self.calls + 1
        return x * self.table * self.scale / self.calls


def replacing():
    return nn.Sequential(Replacing(), *chain())


def _train_replacing(ctx):
    engine = piped(ctx, 4, settings(), replacing, loss_fn=mse_loss)
    return trained(engine, batches=stream(engine, points))


def test_measuring_the_shapes_restores_a_replaced_buffer_but_keeps_a_cache(four_ranks):
    assert_same_run(four_ranks.run(4, _train_replacing), plain(replacing(), points, mse_loss))


def test_set_random_seed_seeds_all_three_generators():
    def drawn(seed):
        deepspeed.runtime.utils.set_random_seed(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert drawn(2**70 + 1) == drawn(2**70 + 1)
    assert set(drawn(1)).isdisjoint(drawn(2))


def _seeded_weights(ctx, stages):
    torch.manual_seed(ctx.rank)
    layers = [LayerSpec(nn.Linear, 2, 2) for _ in range(4)]
    return weights(PipelineModule(layers, stages, seed_layers=True, base_seed=7))


@pytest.mark.parametrize("stages", [2, 4])
def test_seeded_layers_start_the_same_in_any_cut(four_ranks, stages):
    layers = [torch.manual_seed(7 + index) and nn.Linear(2, 2) for index in range(4)]
    whole = joined(four_ranks.run(4, _seeded_weights, stages))
    assert_same_bits(whole, weights(nn.Sequential(*layers)))


@pytest.mark.parametrize(
    ("method", "stages", "bounds"),
    [
        ("uniform", 4, [0, 2, 4, 5, 6]),
        ("parameters", 2, [0, 2, 6]),
        ("type:embed|tanh", 2, [0, 1, 6]),
        ("type:linear", 3, [0, 3, 4, 6]),
    ],
)
def test_the_layers_are_cut_by_the_method(method, stages, bounds):
    small = [LayerSpec(nn.Linear, 2, 2), nn.Linear(2, 2), nn.Linear(9, 9).requires_grad_(False)]
    layers = [LayerSpec(nn.Embedding, 6, 2), torch.tanh, *small, nn.ReLU()]
    assert partition(layers, stages, method) == bounds


def _train_on_dataset(ctx):
    rows = [micro_batch(number) for number in range(6)]
    dataset = torch.utils.data.TensorDataset(*map(torch.cat, zip(*rows, strict=True)))
    engine = piped(ctx, 2, arguments={"training_data": dataset})
    assert isinstance(engine, deepspeed.PipelineEngine)
    assert engine.get_batch_info() == (WINDOW * ROWS, ROWS, WINDOW // 2)
    assert (engine.world_size, engine.dp_world_size, engine.mp_world_size) == (4, 2, 2)
    assert engine.data_parallel_group is engine.grid.get_data_parallel_group()
    assert (engine.is_first_stage(), engine.is_last_stage()) == (ctx.rank < 2, ctx.rank >= 2)
    losses = [engine.train_batch().item() for _ in range(STEPS)]
    assert (engine.global_steps, engine.global_samples) == (STEPS, STEPS * WINDOW * ROWS)
    engine.set_train_batch_size(6 * ROWS)
    engine.train_batch()
    assert (engine.micro_batches, engine.global_samples) == (3, (STEPS * WINDOW + 6) * ROWS)
    return losses


def test_training_data_is_divided_among_the_pipelines_and_repeats(four_ranks):
    expected = plain(make=lambda number: micro_batch(number % 6))[0]
    assert four_ranks.run(4, _train_on_dataset) == [pytest.approx(expected, rel=TOLERANCE)] * 4


def _evaluate(ctx, stage, optimizer):
    engine = piped(ctx, 2, settings(stage, optimizer=optimizer))
    model, is_last = Unsplit(), engine.is_last_stage()
    losses = [loss_of(model(inputs), labels) for inputs, labels in map(micro_batch, range(6))]
    close = torch.testing.assert_close

    engine.set_dataiterator(kept := stream(engine))
    close(engine.eval_batch(stream(engine)), sum(losses[:4]) / 4)
    assert not engine.module.training
    loss, logits = engine.eval_batch(stream(engine), return_logits=True, num_micro_batches=3)
    close(loss, sum(losses) / 6)
    close(logits, model(micro_batch(4 + ctx.rank % 2)[0]) if is_last else None)
    close(engine.eval_batch(stream(engine), num_micro_batches=1), sum(losses[:2]) / 2)
    each = engine.eval_batch(stream(engine), reduce_output=None, bcast_loss=False)
    close(each, losses[ctx.rank % 2 : 4 : 2] if is_last else None)
    outputs = engine.eval_batch(stream(engine), compute_loss=False, reduce_output=None)
    close(outputs and outputs[0], model(micro_batch(ctx.rank % 2)[0]) if is_last else None)
    assert engine.data_iterator is kept
    return trained(engine) if optimizer else None


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluation_gives_the_losses_and_leaves_training_alone(four_ranks, stage):
    assert_same_run(four_ranks.run(4, _evaluate, stage, SGD), plain())
    four_ranks.run(4, _evaluate, stage, None)


class Reporting(PipelineModule):
    """Its last layer gives the loss, so the labels travel with the inputs."""

    def __init__(self):
        first, _, second, third = chain()
        layers = [lambda pair: (first(pair[0]).relu(), pair[1]), self.finish]
        super().__init__(layers, 2, partition_method="uniform")
        self.own = nn.ModuleDict({"0": first} if self.stage_id == 0 else {"2": second, "3": third})

    def finish(self, pair):
        self.latest = mse_loss(self.own["3"](self.own["2"](pair[0])), pair[1])
        return self.latest

    def get_additional_losses(self):
        return {"doubled": 2 * self.latest}


def _train_reporting(ctx):
    engine = start(ctx, settings(), Reporting())
    engine.set_batch_fn(lambda number: (points(number), None))
    losses, norms, last = trained(engine, batches=stream(engine, int))
    assert engine.get_additional_losses()["doubled"].item() == pytest.approx(2 * losses[-1])
    return losses, norms, {name.removeprefix("own."): weight for name, weight in last.items()}


def test_the_last_layer_may_give_the_loss_and_report_others(four_ranks):
    assert_same_run(four_ranks.run(4, _train_reporting), plain(chain(), points, mse_loss))


def _resume(ctx, folder, saving, loading):
    first, second, third = (
        piped(ctx, stages, settings(stage, optimizer=ADAMW))
        for stages, stage in (saving, loading, loading)
    )
    losses, norms, saved = trained(first, 2)
    first.save_checkpoint(folder, client_state={"epoch": 1})
    first.save_16bit_model(folder)
    assert second.load_checkpoint(folder)[1] == {"epoch": 1}
    third.load_checkpoint(folder, load_module_only=True)
    more, more_norms, last = trained(second, 2)
    return (losses + more, norms + more_norms, last), saved, weights(third.module)


@pytest.mark.parametrize(
    ("saving", "loading"), [((2, 1), (4, 2)), ((1, 2), (2, 3)), ((2, 3), (4, 0))]
)
def test_a_checkpoint_loads_on_another_number_of_stages(four_ranks, tmp_path, saving, loading):
    runs, saved, loaded = zip(*four_ranks.run(4, _resume, tmp_path, saving, loading), strict=True)
    assert_same_run(runs, plain(steps=4, optimizer=ADAMW))
    assert_same_bits(joined(loaded), joined(saved))
    assert_same_bits(torch.load(tmp_path / "pytorch_model.bin"), joined(saved))


def partly_tied(names="weight"):
    tied = TiedLayerSpec("both", nn.Linear, 3, 3, tied_weight_attr=names)
    return [tied, torch.tanh, tied, lambda x: x[:, :2]]


def _train_partly_tied(ctx, folder, names):
    def make(stages):
        torch.manual_seed(ctx.rank)
        return piped(ctx, stages, layers=lambda: partly_tied(names), loss_fn=mse_loss)

    engine = make(2)
    last = trained(engine, batches=stream(engine, points))[2]
    engine.save_checkpoint(folder)
    for module_only in (False, True):
        (other := make(2)).load_checkpoint(folder, load_module_only=module_only)
        assert_same_bits(weights(other.module), last)
    if names == "weight":
        assert "another model" in message_of(sw.InvalidInput, make(4).load_checkpoint, folder)
    return last


@pytest.mark.parametrize("names", ["weight", ["weight", "bias"]], ids=str)
def test_only_the_named_weights_are_tied(four_ranks, tmp_path, names):
    first, *_, last = four_ranks.run(4, _train_partly_tied, tmp_path, names)
    same = [name.rpartition(".")[2] for name in first if torch.equal(first[name], last[name])]
    assert same == ([names] if isinstance(names, str) else names)


class Table(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, bias=False)
        self.requires_grad_(False).register_buffer("shift", torch.zeros(3))


def _move_frozen_table(ctx, folder, stage):
    def make(stages):
        tied = TiedLayerSpec("table", Table)
        layers = [tied, nn.Linear(3, 3), tied, nn.Linear(3, 2)]
        return piped(ctx, stages, settings(stage), lambda: layers, loss_fn=mse_loss)

    torch.manual_seed(ctx.rank)
    engine, other = make(2), make(1)
    saved = trained(engine, 1, stream(engine, points))[2]
    shift = engine.module.tied_modules["table"].shift.fill_(engine.stage_id)
    assert "table.shift" in message_of(sw.InvalidInput, engine.save_checkpoint, folder)
    shift.fill_(7)
    engine.save_checkpoint(folder)
    other.load_checkpoint(folder)
    assert other.module.tied_modules["table"].shift.tolist() == [7] * 3
    return saved, weights(other.module)


def test_a_tied_module_may_be_frozen_and_have_a_buffer(four_ranks, tmp_path):
    saved, loaded = zip(*four_ranks.run(4, _move_frozen_table, tmp_path, 3), strict=True)
    assert_same_bits(joined(loaded), joined(saved))


def _initialize_twice(ctx, stage):
    first = piped(ctx, 2, settings(3))
    losses, norms, _ = trained(first, 1)
    batches = stream(first)
    more, more_norms, last = trained(start(ctx, settings(stage), first.module), 2, batches)
    return losses + more, norms + more_norms, last


def test_a_second_engine_takes_over_from_stage_3(four_ranks):
    assert_same_run(four_ranks.run(4, _initialize_twice, 1), plain())


def _run_out_of_data(ctx):
    engine = piped(ctx, 4)
    short = itertools.islice(stream(engine), WINDOW - (ctx.rank == 3))
    message_of(StopIteration, engine.train_batch, short)
    return trained(engine)


def test_all_stages_stop_when_the_data_ends_and_can_go_on(four_ranks):
    assert_same_run(four_ranks.run(4, _run_out_of_data), plain())


def _refusals(ctx):
    def refused(call, *args, **kwargs):
        return message_of(sw.InvalidInput, call, *args, **kwargs)

    def under_zero_init():
        with deepspeed.zero.Init():
            PipelineModule(language_model(), 2)

    def sending(value):
        engine = piped(ctx, 4, layers=lambda: [nn.Linear(3, 2), lambda _: value, abs, abs])
        engine.train_batch(stream(engine, points))

    def with_other_groups():
        model = PipelineModule(chain(), 2, partition_method="uniform")
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        start(ctx, settings(), model, model_parameters=groups)

    def without_gradients():
        with torch.no_grad():
            engine.train_batch(stream(engine))

    engine, shared, layers = piped(ctx, 4), nn.Linear(2, 2), language_model()
    for call in (engine, engine.backward, engine.step):
        assert "call train_batch()" in message_of(PipelineError, call, torch.ones(1))
    with deepspeed.zero.Init():
        presharded = chain()
    return {
        "needs num_stages or a topology": refused(PipelineModule, layers),
        "must divide the number of ranks (4)": refused(PipelineModule, layers, 3),
        "has 2 ranks, but the job has 4": refused(
            PipelineModule, layers, topology=PipeDataParallelTopology(2, 1)
        ),
        "'expert'": refused(
            PipelineModule, layers, topology=ProcessTopology(["pipe", "data", "expert"], [2, 1, 2])
        ),
        "need as many layers": refused(PipelineModule, layers[:3], 4),
        "but is 'profile'": refused(PipelineModule, layers, 2, partition_method="profile"),
        "matches none": refused(PipelineModule, layers, 2, partition_method="type:conv"),
        "layer 1 must be a module": refused(PipelineModule, [shared, 3], 2),
        "takes a subclass": refused(LayerSpec, shared),
        "use TiedLayerSpec": refused(PipelineModule, [shared, shared], 2),
        "cannot be built under zero.Init": refused(under_zero_init),
        "build it without zero.Init": refused(piped, ctx, 2, layers=lambda: presharded),
        "which Linear lacks": refused(piped, ctx, 2, layers=lambda: partly_tied("table")),
        "takes no mpu": refused(piped, ctx, 2, arguments={"mpu": object()}),
        "no trainable parameter": refused(piped, ctx, 2, arguments={"model_parameters": []}),
        "keep a group even where it is empty": refused(with_other_groups),
        "data-parallel ranks (2)": refused(piped, ctx, 2, settings(window=3)),
        "managed_gradient_accumulation": refused(
            piped, ctx, 2, settings(managed_gradient_accumulation=False)
        ),
        "need data": refused(engine.train_batch),
        "a pair of inputs and labels": refused(engine.train_batch, itertools.repeat({})),
        "stage 1 must be a tensor or a tuple of tensors": refused(sending, (torch.ones(1), None)),
        "needs gradients": refused(without_gradients),
        "'avg' or None": refused(engine.eval_batch, stream(engine), reduce_output="sum"),
        "as many micro-batches": refused(
            engine.eval_batch, stream(engine), num_micro_batches=1 + ctx.rank
        ),
    }


def test_what_is_not_supported_is_refused_on_every_rank(four_ranks):
    for messages in four_ranks.run(4, _refusals):
        assert {cause: text for cause, text in messages.items() if cause not in text} == {}


def test_the_grids_groups_have_the_jobs_timeout():
    deepspeed.init_distributed(timeout=timedelta(hours=3))
    try:
        grid = PipelineModule([nn.Linear(2, 2)], num_stages=1).mpu()
        assert timeout_of(grid.get_pipe_parallel_group()) == timedelta(hours=3)
    finally:
        torch.distributed.destroy_process_group()


def test_the_examples_of_the_engine_run():
    engine = deepspeed.runtime.pipe.engine.PipelineEngine
    own = {
        name: item for name, item in test_docstrings.members(engine).items() if name in vars(engine)
    }
    for name, member in own.items():
        if member is not engine._refuse:
            text = inspect.getdoc(member)
            assert ">>> " in text, name
            assert test_docstrings.described_in(text) == test_docstrings.arguments_of(member), name
            test_docstrings.run_examples(engine, member)


def _change_the_width(ctx, resets):
    width = [2]
    layers = [nn.Linear(3, 4), lambda x: x[:, : width[0]], torch.tanh, torch.sum]
    engine = piped(ctx, 2, layers=lambda: layers, loss_fn=None)
    engine.train_batch(stream(engine, points))
    width[0] = 3
    if resets:
        engine.reset_activation_shape()
    engine.train_batch(stream(engine, points))
    return engine.global_steps


def test_shapes_that_the_inputs_do_not_tell_need_a_reset(four_ranks):
    assert four_ranks.run(4, _change_the_width, True) == [2] * 4
    with pytest.raises(AssertionError, match=r"InvalidInput: .* call reset_activation_shape"):
        four_ranks.run(4, _change_the_width, False)
