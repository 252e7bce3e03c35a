"""The config's optimizers and schedules, against their formulas."""

import copy
import math

import pytest
import torch

import shardwise as sw
from shardwise.deepspeed._build import make_scheduler
from shardwise.deepspeed._config import Config
from shardwise.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from support.checks import TOLERANCE, distance, message_of
from support.engines import config, masters, start, train
from support.models import Bag, Net
from support.training import WINDOW, weights_of

STEPS = 3


def trained(ctx, model, stage, name, params):
    engine = start(ctx, config(stage, optimizer={"type": name, "params": params}), model)
    return masters(train(engine, STEPS))


def by_formula(model, update):
    """`update(name, weight, gradient, state, t)` returns the new weight. All is fp64."""
    model = copy.deepcopy(model).double()
    states = {name: {} for name, _ in model.named_parameters()}
    for t in range(1, STEPS + 1):
        model.zero_grad()
        for batch in range((t - 1) * WINDOW, t * WINDOW):
            (model(batch) / WINDOW).backward()
        for name, p in model.named_parameters():
            p.data = update(name, p.data, p.grad, states[name], t)
    return weights_of(model)


def assert_follows(ranks, model, update, stage, name, params):
    for result in ranks.run(3, trained, model, stage, name, params):
        assert distance(result, by_formula(model, update), weights_of(model)) < TOLERANCE


def moments(g, state, beta2=0.999):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    return state["m"], state["v"]


@pytest.mark.parametrize(
    "params",
    [{}, {"bias_correction": False, "max_coeff": 0.05}, {"eps_inside_sqrt": True, "min_coeff": 2}],
    ids=str,
)
def test_lamb_has_fused_lambs_formula(params, ranks):
    def update(name, w, g, state, t):
        m, v = moments(g, state)
        u = m / ((v + 1e-6).sqrt() if "eps_inside_sqrt" in params else v.sqrt() + 1e-6) + 0.1 * w
        c = (w.norm() / u.norm()).clamp(params.get("min_coeff", 0.01), params.get("max_coeff", 10))
        warmth = 1 if "bias_correction" in params else math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        return w - 0.2 * warmth * c * u

    assert_follows(
        ranks, Bag(), update, 2, "lamb", params | {"lr": 0.2, "eps": 1e-6, "weight_decay": 0.1}
    )


def test_adam_can_have_l2_decay_and_no_bias_correction(ranks):
    def update(name, w, g, state, t):
        m, v = moments(g + 0.1 * w, state)
        return w - 0.01 * m / (v.sqrt() + 1e-3)

    params = {"adam_w_mode": False, "bias_correction": False, "weight_decay": 0.1}
    assert_follows(ranks, Bag(), update, 1, "Adam", params | {"lr": 0.01, "eps": 1e-3})


def muon_update(name, w, g, state, t):
    if w.ndim < 2 or "embed" in name:
        m, v = moments(g, state, beta2=0.95)
        return 0.999 * w - 0.01 * m / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-4)
    state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
    ahead = 0.05 * g + 0.95 * state["m"]
    # The iteration is a polynomial in the singular values.
    left, s, right = torch.linalg.svd(ahead.flatten(1) if w.ndim == 4 else ahead, False)
    s = s / (s.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    direction = (left @ s.diag_embed() @ right).view(w.shape)
    return 0.998 * w - 0.02 * math.sqrt(max(1, w.shape[-2] / w.shape[-1])) * direction


@pytest.mark.parametrize("stage", [0, 3])
def test_muon_orthogonalises_matrices_at_every_stage(stage, ranks):
    model = Bag(((37, 19), (5,), (3, 40), (2, 6, 4), (4, 2, 3, 2)))
    model.embed = torch.nn.Parameter(torch.ones(4, 4))
    params = {"adam_lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
    assert_follows(ranks, model, muon_update, stage, "Muon", params)


@pytest.mark.parametrize(
    ("name", "params"), [("rmsprop", {"lr": 0.01, "eps": 1e-3}), ("Adagrad", {"eps": 1e-3})]
)
def test_torchs_optimizers_go_by_their_names(name, params, ranks):
    model = Net()
    kind = {"rmsprop": torch.optim.RMSprop, "Adagrad": torch.optim.Adagrad}[name]

    def update(name, w, g, state, t):
        weight = state.setdefault("weight", w.clone())
        weight.grad = g
        state.setdefault("optimizer", kind([weight], **params)).step()
        return weight.clone()

    assert_follows(ranks, model, update, 2, name, params)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: FusedAdam(p, 0.1, weight_decay=0.1), torch.optim.AdamW),
        (lambda p: DeepSpeedCPUAdam(p, 0.1, weight_decay=0.1, adamw_mode=False), torch.optim.Adam),
    ],
)
def test_the_adam_classes_work_alone_and_can_be_copied(ours, theirs):
    models = Bag(), Bag()
    first, optimizer = copy.deepcopy((models[0], ours(models[0].parameters())))
    pairs = (first, optimizer), (models[1], theirs(models[1].parameters(), 0.1, weight_decay=0.1))
    for model, optimizer in pairs:
        for batch in range(STEPS):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    assert distance(weights_of(first), weights_of(models[1]), weights_of(Bag())) < TOLERANCE


def scheduler_for(name, **params):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=8, betas=(0.5, 0.7))
    return make_scheduler(Config({"scheduler": {"type": name, "params": params}}), optimizer)


LINEAR = {"warmup_num_steps": 2, "warmup_type": "linear"}
CYCLE = {"cycle_min_lr": 2, "cycle_max_lr": 6, "cycle_first_step_size": 2}


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 4, 4 * math.log2(3), 8, 8]),
        (
            "WarmupDecayLR",
            LINEAR | {"total_num_steps": 4, "warmup_max_lr": 4},
            [0, 0, 2, 4, 2, 0, 0],
        ),
        (
            "WarmupCosineLR",
            LINEAR | {"total_num_steps": 5, "cos_min_ratio": 0},
            [0, 0, 4, 6, 2, 0, 0],
        ),
        ("LRRangeTest", {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2}, [2, 3, 4, 5]),
        ("OneCycle", CYCLE | {"decay_step_size": 1, "decay_lr_rate": 1}, [2, 4, 6, 4, 2, 1, 2 / 3]),
        ("StepLR", {"step_size": 2, "gamma": 0.5}, [8, 8, 4, 4, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_schedule_gives_its_rates_also_after_a_restart(name, params, rates):
    scheduler = scheduler_for(name, **params)
    for rate in rates:
        assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        restarted = scheduler_for(name, **params)
        restarted.load_state_dict(scheduler.state_dict())
        assert restarted.get_last_lr() == pytest.approx([rate])
        scheduler.step()


def test_one_cycle_moves_only_the_first_beta_and_starts_at_its_top():
    scheduler = scheduler_for("OneCycle", **CYCLE)
    for momentum in (0.9, 0.85, 0.8, 0.85, 0.9, 0.9):
        assert scheduler.optimizer.param_groups[0]["betas"] == pytest.approx((momentum, 0.7))
        scheduler.step()


@pytest.mark.parametrize("setting", [{"window": 0.5}, {"hysteresis": 0}, {"minimum": 1e9}], ids=str)
def test_a_bad_dynamic_loss_scale_is_named(setting):
    scale = sw.DynamicLossScale(**setting)
    message = message_of(sw.InvalidInput, sw.shard, Bag(), torch.optim.SGD, loss_scale=scale)
    assert f"{next(iter(setting))} of" in message


def added_to_muon(ctx):
    settings = config(optimizer={"type": "Muon", "params": {"betas": [0.8, 0.99]}})
    optimizer = start(ctx, settings).optimizer
    optimizer.add_param_group({"params": list(torch.nn.Linear(3, 4).parameters())})
    return [optimizer.param_groups[-1][key] for key in ("use_muon", "lr", "betas")]


def test_a_group_that_is_added_to_muon_is_adamws(ranks):
    use_muon, rate, betas = ranks.run(3, added_to_muon)[0]
    assert (use_muon, rate, tuple(betas)) == (False, 3e-4, (0.8, 0.99))
