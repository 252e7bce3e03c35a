"""`shardwise demo --checkpoint`."""

from dataclasses import replace
from unittest import mock

import pytest

import shardwise as sw
from shardwise.demo import saving, training
from shardwise.demo.settings import Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus
from support.checks import assert_same_bits, message_of

TEXT = b"To be sharded, or not to be sharded.\n" * 40


class Interrupted(Task):
    def training_loss(self, model, step, rank):
        if step == 7:
            raise TimeoutError
        return super().training_loss(model, step, rank)


class FromStep6(Task):
    def training_loss(self, model, step, rank):
        assert step >= 6
        return super().training_loss(model, step, rank)


@mock.patch.object(saving, "SAVE_EVERY", 3)
@mock.patch.object(training, "_SAMPLE_BYTES", 8)
def interrupt_and_resume(_ctx, folder):
    corpus, plain = Corpus.from_bytes("text", TEXT), Settings(ranks=3, steps=9)
    saved = replace(plain, checkpoint=folder)
    message_of(TimeoutError, training.train, Interrupted(saved, corpus))
    refusal = message_of(sw.InvalidInput, training.train, Task(replace(saved, seed=1), corpus))
    assert "had --seed 0, not 1" in refusal
    resumed = training.train(FromStep6(replace(saved, stage=1), corpus))
    return resumed, training.train(Task(plain, corpus))


def test_an_interrupted_demo_ends_as_an_unbroken_one(ranks, tmp_path):
    resumed, unbroken = ranks.run(3, interrupt_and_resume, tmp_path)[0]
    assert_same_bits(resumed.opening.weights, unbroken.opening.weights)
    assert replace(resumed, opening=None) == replace(unbroken, opening=None)
    assert len(resumed.losses) == 9
    task = Task(Settings(ranks=1), Corpus.from_bytes("text", TEXT))
    whole_batch = task.training_loss(task.model(), step=0, rank=0)
    assert resumed.losses[0] == pytest.approx(whole_batch.item(), rel=1e-5)


@mock.patch.object(saving, "SAVE_EVERY", 3)
@mock.patch.object(training, "_SAMPLE_BYTES", 8)
def resume_without_losses(_ctx, folder):
    corpus, save = Corpus.from_bytes("text", TEXT), sw.ShardedOptimizer.save
    settings = Settings(ranks=3, steps=9, checkpoint=folder)

    def save_without_losses(optimizer, path, extra):
        del extra["history"]["losses"]
        save(optimizer, path, extra)

    with mock.patch.object(sw.ShardedOptimizer, "save", save_without_losses):
        message_of(TimeoutError, training.train, Interrupted(settings, corpus))
    return training.train(FromStep6(settings, corpus))


def test_the_curve_starts_at_a_checkpoint_that_has_no_losses(ranks, tmp_path):
    outcome = ranks.run(3, resume_without_losses, tmp_path)[0]
    assert (outcome.steps, len(outcome.losses)) == (9, 3)
