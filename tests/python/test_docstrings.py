"""Every public name has a docstring with its arguments and an example, and the examples run."""

import dataclasses
import doctest
import enum
import inspect
import re
import sys
from importlib import import_module

import pytest
import torch.distributed as dist

import shardwise as sw

# Nothing here may need DeepSpeed, and where it is installed, accelerate takes seconds to import it.
sys.modules.setdefault("deepspeed", None)

MODULES = [
    "shardwise",
    "shardwise.accelerate",
    "shardwise.lightning",
    "shardwise.optim",
    "shardwise.trainer",
    "shardwise.deepspeed",
    "shardwise.deepspeed.accelerator",
    "shardwise.deepspeed.checkpoint",
    "shardwise.deepspeed.checkpoint.utils",
    "shardwise.deepspeed.compression",
    "shardwise.deepspeed.compression.helper",
    "shardwise.deepspeed.moe",
    "shardwise.deepspeed.moe.utils",
    "shardwise.deepspeed.ops",
    "shardwise.deepspeed.ops.adagrad",
    "shardwise.deepspeed.ops.adam",
    "shardwise.deepspeed.ops.lamb",
    "shardwise.deepspeed.ops.lion",
    "shardwise.deepspeed.pipe",
    "shardwise.deepspeed.runtime",
    "shardwise.deepspeed.runtime.activation_checkpointing",
    "shardwise.deepspeed.runtime.activation_checkpointing.checkpointing",
    "shardwise.deepspeed.runtime.base_optimizer",
    "shardwise.deepspeed.runtime.config",
    "shardwise.deepspeed.runtime.dataloader",
    "shardwise.deepspeed.runtime.lr_schedules",
    "shardwise.deepspeed.runtime.pipe",
    "shardwise.deepspeed.runtime.pipe.module",
    "shardwise.deepspeed.runtime.pipe.topology",
    "shardwise.deepspeed.runtime.utils",
    "shardwise.deepspeed.runtime.zero",
    "shardwise.deepspeed.runtime.zero.partition_parameters",
    "shardwise.deepspeed.trainer",
    "shardwise.deepspeed.utils",
    "shardwise.deepspeed.utils.logging",
    "shardwise.deepspeed.utils.module_utils",
    "shardwise.deepspeed.utils.zero_to_fp32",
    "shardwise.deepspeed.zero",
]
# The names of these are defined elsewhere.
FORWARDING = {
    "shardwise.deepspeed.comm",
    "shardwise.deepspeed.runtime.engine",
    "shardwise.deepspeed.runtime.pipe.engine",
}
# Users get these from a call, so their constructors are not public.
RETURNED = {"ShardedOptimizer", "SaveHandle", "DeepSpeedEngine", "DeepSpeedOptimizer"}
# These examples start two more ranks.
SKIPPED = {"check", "CheckReport"}


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "shardwise"


def exported(module):
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: item for name, item in found.items() if callable(item)}


def members(item):
    """A class's public methods and properties, except those that a library defines."""
    bases = reversed(item.__mro__) if inspect.isclass(item) else ()
    return {
        name: member
        for base in filter(is_ours, bases)
        if base is item or base is not sw.ShardedOptimizer  # Its examples go on from its own.
        for name, member in vars(base).items()
        if not name.startswith("_") and (callable(member) or isinstance(member, property))
        if not getattr(member, "__override__", False)
    }


def arguments_of(item):
    if isinstance(item, property) or item.__name__ in RETURNED:
        return []
    if dataclasses.is_dataclass(item):
        return list(vars(item).get("__annotations__", {}))
    if inspect.isclass(item) and issubclass(item, Exception | enum.Enum):
        return []
    function = item.__init__ if inspect.isclass(item) else item
    return [name for name in inspect.signature(function).parameters if name != "self"]


def described_in(docstring):
    sections = re.findall(r"^(?:Args|Attributes):.*\n((?: .*\n)+)", f"{docstring}\n", re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", "".join(sections), re.MULTILINE)


def docstring_of(item):
    """Its own, where `inspect.getdoc` would fall back on that of a base class."""
    return inspect.cleandoc(item.__doc__ or "")


@pytest.mark.parametrize("name", MODULES)
def test_public_names_have_their_arguments_and_an_example(name):
    module = import_module(name)
    assert module.__doc__
    items = [getattr(module, key) for key in module.__all__]
    assert {item.__name__ for item in items if inspect.ismodule(item)} <= {*MODULES, *FORWARDING}
    for key, item in exported(module).items():
        for label, part in {key: item, **members(item)}.items():
            docstring, arguments = docstring_of(part), arguments_of(part)
            assert re.search(r"^Examples:\n(.*\n)*    >>> ", docstring, re.MULTILINE), (key, label)
            assert ("+SKIP" in docstring) == (label in SKIPPED), (key, label)
            if arguments:
                assert described_in(docstring) == arguments, (key, label)


def run_examples(*items):
    """Runs their examples one after the other, in one namespace that starts empty."""
    text = "\n\n".join(map(docstring_of, items))
    test = doctest.DocTestParser().get_doctest(text, {}, "examples", None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report, was_initialized = [], dist.is_initialized()
    try:
        runner.run(test, out=report.append, clear_globs=False)
    finally:
        for value in test.globs.values():
            for optimizer in (value, getattr(value, "optimizer", None)):
                if isinstance(optimizer, sw.ShardedOptimizer):
                    optimizer.close()
        if dist.is_initialized() and not was_initialized:
            dist.destroy_process_group()
    assert not report, "".join(report)


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_module(name)
    run_examples(module)
    for item in exported(module).values():
        run_examples(item)
        # A method's example goes on from that of its class.
        for member in members(item).values():
            run_examples(item, member)
