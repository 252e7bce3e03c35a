"""`extra` comes back exactly as it was given, or is refused by name."""

import argparse
import dataclasses
import datetime
import enum
import functools
import os
import pickle
import random
import re
import struct
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers
from torch.serialization import safe_globals

import shardwise as sw
from shardwise._checkpoint.encoding import object_codec
from support.models import Bag, randn
from support.pool import Rank
from support.training import Run


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("extra")
    with Rank() as ctx:
        opt = Run(ctx, Bag([(2,)])).opt

        def save_and_load(extra):
            opt.save(path, extra)
            return opt.load(path)

        yield save_and_load


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
PLAIN = st.recursive(
    KEYS | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
)


@given(PLAIN)
def test_plain_data(round_trip, extra):
    assert_identical(round_trip(extra), extra)


def test_the_less_plain_types(round_trip):
    extra = {
        (1, "a"): [-0.0, float("nan"), -float("inf"), 5e-324, 2**200, 1 + 2j, "\ud800"],
        "type": {"type": "tuple", "items": []},
        "containers": [
            Counter({3: 2}),
            OrderedDict(b=1, a=2),
            {1, 2},
            frozenset("ab"),
            deque([1], 3),
        ],
        "lazy": defaultdict(list, a=[1]),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
        "numpy": [np.float64(0.1), np.int8(3), np.arange(6).reshape(2, 3).T, np.zeros(0)],
        "generators": [random.Random(0).getstate(), np.random.RandomState(0).get_state()],
    }
    loaded = round_trip(extra)
    assert_identical(loaded, extra)
    assert loaded["lazy"].default_factory is list
    assert loaded["containers"][-1].maxlen == 3


def test_tensors_of_any_dtype_and_layout(round_trip):
    values = randn((3, 4), 0)
    dtypes = [torch.float64, torch.bfloat16, torch.bool, torch.int16, torch.complex128]
    tensors = [values.to(dtype) for dtype in dtypes]
    tensors += [values.T, values[:, 1], values[1, :1].expand(2, 3), (values * 1j).conj()]
    tensors += [torch.tensor(3), torch.empty(0, 2, dtype=torch.int64), torch.arange(9)[::9]]
    tensors += [torch.get_rng_state(), torch.nn.Parameter(values)]
    loaded, first, second = round_trip([tensors, values, values])
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded[5].stride() == values.T.stride()
    assert type(loaded[-1]) is torch.nn.Parameter
    assert loaded[-1].requires_grad
    assert first is second


SCHEDULERS = {
    "multi-step": lambda opt: schedulers.MultiStepLR(opt, [2, 2, 5]),
    "lambda": lambda opt: schedulers.LambdaLR(opt, lambda step: np.cos(step / 9)),
    "plateau": schedulers.ReduceLROnPlateau,
    "cyclic": lambda opt: schedulers.CyclicLR(opt, 0.1, 0.5),
    "sequential": lambda opt: schedulers.SequentialLR(
        opt, [schedulers.LinearLR(opt), schedulers.CosineAnnealingWarmRestarts(opt, 3)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_torchs_schedulers(round_trip, name):
    state = SCHEDULERS[name](torch.optim.SGD(Bag().parameters(), momentum=0.9)).state_dict()
    assert_identical(round_trip(state), state)


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (lambda: 0, "cannot be found by its name"),
        (threading.Lock(), "it is a _thread.lock, which cannot be pickled"),
        (torch.empty(2, dtype=torch.bits8), "no dtype 'bits8'"),
        (endless(), "it contains itself"),
    ],
    ids=range(4),
)
def test_anything_else_is_refused_by_name(round_trip, value, why):
    with pytest.raises(sw.InvalidInput, match=r"^extra\['a'\]\[1\].* cannot be saved") as caught:
        round_trip({"a": [0, value]})
    assert why in str(caught.value)


class Phase(enum.Enum):
    FIT = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Options:
    folder: Path
    sizes: list


Point = namedtuple("Point", "x y")


def test_common_types_need_no_permission(round_trip):
    extra = [
        argparse.Namespace(data=Path("a/b"), inner=SimpleNamespace(phase=Phase.FIT)),
        [Options(PurePosixPath("/c"), [1, (2,)]), Point(1, [2]), range(1, 9, 2), slice(None, 3)],
        [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.timedelta(1, 2)],
        [datetime.date(2020, 1, 2), datetime.time(1, 2), uuid.UUID(int=7)],
        [Decimal("0.10"), Fraction(1, 3), torch.nn.ReLU, torch.optim.AdamW, str],
        [torch.__version__, {Point(1, 2): 3, Phase.FIT: 4, str: 5}, defaultdict(str)],
        [np.array([["a", "bc"]]), np.str_("d"), np.str_(""), np.datetime64("2020-01-02")],
        [np.dtype("float32"), np.arange(3, dtype=">i4"), np.array([], dtype="U2")],
    ]
    assert_identical(round_trip(extra), extra)
    generators = random.Random(3), torch.Generator().manual_seed(3)
    python, torchs = round_trip(generators)
    assert python.random() == generators[0].random()
    assert torch.rand(1, generator=torchs) == torch.rand(1, generator=generators[1])


class Celsius(float):
    pass


class History(list):
    pass


class Table(dict):
    pass


class Slotted:
    __slots__ = ("value",)


class Tracker:
    restored = 0

    def __init__(self, parent=None):
        self.parent, self.children = parent, []

    def __setstate__(self, state):
        Tracker.restored += 1
        vars(self).update(state)


def test_with_permission_anything_comes_back_as_from_pickle(round_trip, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRUST_CHECKPOINTS", "1")
    extra = [Celsius(3), History([1]), Table(a=2), len, re.compile("a+"), Access(3), ...]
    extra += [np.array([None, "a"]), np.zeros(2, dtype="i4,f4"), Point, ValueError]
    assert_identical(round_trip(extra), pickle.loads(pickle.dumps(extra)))

    root, slotted, layer = Tracker(), Slotted(), torch.nn.Linear(2, 3)
    root.children += [Tracker(root), root.children]
    slotted.value = functools.partial(max, 3)
    tensors = [torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
    root, same, slotted, new_layer, upper, (sparse, meta) = round_trip(
        [root, root, slotted, layer, "a".upper, tensors]
    )
    assert root is same is root.children[0].parent
    assert root.children[1] is root.children
    assert (slotted.value(1), upper(), meta.is_meta) == (3, "A", True)
    assert torch.equal(new_layer(sparse.to_dense()), layer(torch.eye(2)))


def test_other_classes_need_permission_and_the_error_names_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(Tracker, "restored", 0)
    with Rank() as ctx:
        run = Run(ctx, Bag([(2,)]))
        run.opt.save(tmp_path, [Tracker(Path("a")), Celsius(3)])
        weights = run.train().opt.full_parameters()
        with pytest.raises(sw.InvalidInput, match=r"Celsius, \S*Tracker.*_CHECKPOINTS=1.*add_safe"):
            run.opt.load(tmp_path)
        with safe_globals([Tracker]), pytest.raises(sw.InvalidInput, match="Celsius, and"):
            run.opt.load(tmp_path)
        assert Tracker.restored == 0
        torch.testing.assert_close(run.opt.full_parameters(), weights, rtol=0, atol=0)
        with safe_globals([Tracker, Celsius]):
            tracker, degrees = run.opt.load(tmp_path)
        assert (tracker.parent, degrees, Tracker.restored) == (Path("a"), 3, 1)


class Calling:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@dataclasses.dataclass
class Cleaning:
    def __del__(self):
        pass


def test_a_file_cannot_have_anything_called(round_trip, tmp_path):
    made = str(tmp_path / "made")
    for value in (
        Calling(os.mkdir, (made,)),
        Calling(argparse.Namespace, (), made, None, None, os.mkdir),
        Calling(argparse.Namespace, (), 1, None, None, torch.nn.ReLU),
        Calling(torch.nn.ReLU, ()),
        Calling(argparse.Namespace, (), (None, {"__class__": torch.nn.ReLU})),
        Calling(Options, (made, [])),
        defaultdict(functools.partial(os.mkdir, made)),
        Cleaning(),
        os.mkdir,
    ):
        with pytest.raises(sw.InvalidInput, match="could run code"):
            round_trip(argparse.Namespace(value=value))
    assert not os.path.exists(made)
    with pytest.raises(sw.InvalidInput, match="changes the class"):
        round_trip(Calling(argparse.Namespace, (), {"__class__": torch.nn.ReLU}))


@dataclasses.dataclass
class Job:
    runs = 0

    def __call__(self, *_):
        Job.runs += 1
        return []

    __iter__ = __index__ = __str__ = __getitem__ = __call__

    def __hash__(self):
        return len(self())


def test_no_object_from_a_file_is_called(round_trip, monkeypatch):
    job, namespace = Job(), argparse.Namespace
    for value in (
        Calling(namespace, (), SimpleNamespace(keys=job)),
        Calling(namespace, (), (None, SimpleNamespace(items=job))),
        Calling(uuid.UUID, (namespace(replace=job),)),
        Calling(uuid.UUID, (None, None, None, None, 1), defaultdict(torch.nn.ReLU)),
        Calling(namespace, (), 1, None, None, uuid.UUID),
        Calling(random.Random, (), job),
        Calling(type(torch.__version__), (job,)),
        Calling(range, (job,)),
        namespace(_get_kwargs=job),
        defaultdict(job),
        {(1, job): 2},
        {job},
    ):
        monkeypatch.setattr(Job, "runs", 0)
        with pytest.raises(sw.InvalidInput, match="could run code"):
            round_trip(value)
        assert Job.runs == 0
    assert round_trip(namespace(keys=job)) == namespace(keys=job)
    with safe_globals([Job]):
        assert round_trip({job}) == {job}


def test_an_object_in_the_place_of_a_list_is_refused(round_trip, monkeypatch):
    job = {"type": "record", "name": f"{__name__}:Job", "items": None, "id": 0, "fields": []}
    for document in (
        {"type": "tuple", "items": job},
        {"type": "dict", "items": [job]},
        {"type": "numbered", "id": 1, "value": job},
    ):
        monkeypatch.setattr(object_codec, "read_document", lambda *_, given=document: given)
        with pytest.raises(sw.InvalidInput, match="malformed"):
            round_trip([])


class Noting(torch.nn.Linear):
    note = "new"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_loose_load_passes_over_extra_state_but_leaves_no_tensor_without_values(tmp_path):
    saved = torch.nn.Sequential(Noting(2, 2), torch.nn.Linear(2, 2))
    loaded = torch.nn.Sequential(Noting(2, 2), Noting(2, 2))
    saved[0].note = "old"
    with torch.device("meta"):
        empty = torch.nn.Sequential(Noting(2, 2), torch.nn.Linear(2, 2))
        empty.register_buffer("table", torch.empty(2))
    with Rank() as ctx:
        ctx.shard(saved, torch.optim.SGD).save(tmp_path)
        ctx.shard(loaded, torch.optim.SGD).load(tmp_path, strict=False)
        assert [layer.note for layer in loaded] == ["old", "new"]
        assert torch.equal(loaded[1].weight, saved[1].weight)
        with pytest.raises(sw.InvalidInput, match="no 'table', and the model has no values"):
            ctx.shard(empty, torch.optim.SGD).load(tmp_path, strict=False)
