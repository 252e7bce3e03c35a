"""Whole training steps end where plain PyTorch's do, on a GPU if there is one."""

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import FREED, assert_close, assert_matches, message_of, reference
from support.gpu import DEVICE, LanguageModel, train_language_model
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.training import LAMB, Run

ADAMW = Own(torch.optim.AdamW, lr=0.02, weight_decay=0.1)
SGD = Own(torch.optim.SGD, lr=0.5, momentum=0.9)


def assert_matches_alone(*args, **options):
    with Rank() as ctx:
        outcome = train_language_model(ctx, *args, **options)
    assert_close([outcome], reference(train_language_model, *args, **options))


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_adamw(tmp_path, stage, offload):
    folder = tmp_path if offload == "disk" else None
    assert_matches_alone(ADAMW, stage=stage, offload=offload, offload_dir=folder)


@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights(dtype, stage, offload):
    # After one step, a master's last bit may round to another weight and change every gradient.
    assert_matches_alone(SGD, dtype, steps=1, stage=stage, offload=offload, loss_scale=1)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_own_optimizer(stage):
    assert_matches_alone(Own(Layerwise, lr=0.02), stage=stage)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_activation_checkpointing(stage, reentrant):
    """On a GPU, autograd runs the hooks and the second forward in a thread of its own."""
    assert_matches_alone(SGD, stage=stage, reentrant=reentrant)


@pytest.mark.parametrize("stage", [2, 3])
def test_three_ranks(ranks, stage):
    assert_matches(ranks, 3, train_language_model, SGD, stage=stage)


@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("rule", [SGD, LAMB], ids=str)
def test_overlap_step(ranks, rule, offload):
    """On a GPU the update runs on a second stream, and LAMB's norms never leave the device."""
    assert_matches_alone(rule, overlap_step=True, offload=offload)
    assert_matches(ranks, 3, train_language_model, rule, overlap_step=True, offload=offload)


def test_a_view_of_a_released_weight_raises_and_training_goes_on():
    with Rank() as ctx:
        run, views = Run(ctx, LanguageModel().to(DEVICE), SGD, stage=3), []
        run.model.blocks[0].up.register_forward_hook(lambda m, *_: views.append(m.weight.t()))
        run.train()
        assert FREED in message_of(RuntimeError, views[0].sum)
        assert run.train().opt.last_step.grad_norm > 0


def test_a_meta_model_is_filled_on_the_device():
    with torch.device("meta"):
        model = nn.Linear(3, 1, bias=False)
    model.register_buffer("ones", torch.ones(3, device=DEVICE))
    with Rank() as ctx:
        opt = ctx.shard(
            model,
            lambda weights: sw.optim.SGD(weights, lr=0.25),
            stage=3,
            init_fn=lambda module: nn.init.constant_(module.weight, 2),
        )
        model(model.ones).sum().backward()
        opt.step()
        assert model(model.ones).item() == 3 * 1.75
