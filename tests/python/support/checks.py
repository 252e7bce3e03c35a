"""How results are compared."""

import copy
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from support.reference import PLAIN

TOLERANCE = 1e-5

# What reading a released weight's storage raises. Some builds cannot be given our own words.
_TAKES_MESSAGE = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")
FREED = "gathered()" if _TAKES_MESSAGE else "Storage that is invalid"


def distance(actual, expected, start=None):
    """‖actual - expected‖ / ‖expected - start‖ over all tensors, with `start` zero by default.

    Dividing by the distance travelled keeps a small rate from hiding a wrong update.
    """
    assert actual.keys() == expected.keys()
    assert all(actual[name].shape == expected[name].shape for name in expected)

    def flat(tensors):
        return torch.cat([tensors[name].double().flatten() for name in expected])

    travelled = (flat(expected) - (flat(start) if start else 0)).norm()
    assert travelled > 0, "the reference did not move"
    return ((flat(actual) - flat(expected)).norm() / travelled).item()


def assert_same_bits(actual, expected):
    """Unlike ==, this tells the two zeros apart."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        differing = (actual[name].view(bits) != tensor.view(bits)).sum().item()
        assert differing == 0, f"{name}: {differing} of {tensor.numel()} elements differ"


def assert_in_step(outcomes):
    """All ranks hold the same masters, and each weight is its master, rounded."""
    masters = outcomes[0].masters
    for outcome in outcomes:
        assert_same_bits(outcome.masters, masters)
        rounded = {name: masters[name].to(w.dtype) for name, w in outcome.start.items()}
        assert_same_bits(outcome.weights, rounded)


def assert_close(outcomes, expected):
    assert_in_step(outcomes)
    assert distance(outcomes[0].masters, expected.masters, expected.start) < TOLERANCE


def reference(scenario, *args, **kwargs):
    args, kwargs = copy.deepcopy((args, kwargs))  # a scenario trains the model it is given
    return scenario(PLAIN, *args, **kwargs)


def assert_matches(ranks, n, scenario, /, *args, **kwargs):
    """`scenario` ends at the same weights on `n` ranks as in one process of plain torch."""
    outcomes = ranks.run(n, scenario, *args, **kwargs)
    assert_close(outcomes, reference(scenario, *args, **kwargs))
    return outcomes


def message_of(error, fn, /, *args, **kwargs):
    """The text of the `error` that the call must raise, for a rank to send back."""
    with pytest.raises(error) as caught:
        fn(*args, **kwargs)
    return str(caught.value)


def is_in_memory(parameter):
    """Whether a stage-3 weight is whole on this rank. Asking does not gather it."""
    with torch._C.DisableTorchFunctionSubclass():
        return parameter.untyped_storage().nbytes() > 0


def scratch_files(folder):
    """The descriptors of this process's files in `folder`, which have no names."""
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if descriptor.readlink().parent == folder:
                found.append(descriptor)
    return found
