"""Any sequence of ordinary calls gives what plain PyTorch gives, or is refused for a known cause.

SHARDWISE_SEQUENCES sets how many are drawn, and SHARDWISE_SEED which.
"""

import os
import tempfile
import warnings
from pathlib import Path

import hypothesis
import torch

import shardwise as sw
from sequences.jobs import Plain, Sharded
from sequences.strategies import sequences


def run_sharded(ctx, sequence, folder):
    """Returns what the script read, and the message that stopped it if one did."""
    warnings.simplefilter("ignore")
    job = Sharded(ctx, sequence.setup, folder)
    try:
        for call in sequence.calls:
            call(job)
    except sw.InvalidInput as refusal:
        return job.seen, str(refusal)
    return job.seen, None


def run_plain(sequence):
    job = Plain(sequence.setup)
    for call in sequence.calls:
        call(job)
    return job.seen


def assert_same_reading(actual, expected, setup):
    (label, tensors), (_, plain) = actual, expected
    # Masters that differ in their last bit may round to different 16-bit weights.
    is_rounded = label == "loss" and set(setup.dtypes) != {torch.float32}
    assert tensors.keys() == plain.keys(), label
    for name, tensor in tensors.items():
        if plain[name].isfinite().all():
            tolerance = 1e-3 if is_rounded else 1e-5
            torch.testing.assert_close(tensor, plain[name], rtol=tolerance, atol=tolerance)
        else:
            assert not tensor.isfinite().all(), name


def is_norms(reading):
    return reading is None or reading[0] == "norms"


def test_a_sequence_of_calls_matches_torch_or_is_refused(ranks):
    outcomes = []

    @hypothesis.seed(int(os.environ.get("SHARDWISE_SEED", 0)))
    @hypothesis.settings(
        max_examples=int(os.environ.get("SHARDWISE_SEQUENCES", 150)),
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(sequences())
    def check(sequence):
        with tempfile.TemporaryDirectory() as folder:
            results = ranks.run(sequence.setup.ranks, run_sharded, sequence, Path(folder))
        expected = run_plain(sequence)
        refusals = [refusal for _, refusal in results]
        assert all(refusals) or not any(refusals), refusals
        for seen, refusal in results:
            assert refusal is None or any(part in refusal for part in sequence.excuses), refusal
            assert refusal or len(seen) == len(expected)
            # A rank may read alone, so no read can tell that the next step will refuse the sums.
            while "different gradients" in (refusal or "") and seen and is_norms(seen[-1]):
                seen.pop()
            for actual, plain in zip(seen, expected, strict=False):
                if actual is not None:  # Another rank read this alone.
                    assert_same_reading(actual, plain, sequence.setup)
        outcomes.append(any(refusals))

    check()
    print(f"{len(outcomes)} sequences: {outcomes.count(False)} matched, {sum(outcomes)} refused")
    assert sum(outcomes) < 0.2 * len(outcomes)
