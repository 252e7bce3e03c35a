import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("support")

# Derandomized, so that a red run can be repeated and a green one stays green.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--short",
        action="store_true",
        help="leave out slow tests, and run each value of a parameter but not each combination",
    )


def pytest_configure(config):
    keep_bytecode(config.rootpath / "build" / "pycache")
    import torch

    # References must round as the ranks do, and leave them the cores.
    torch.set_num_threads(1)


@pytest.hookimpl(trylast=True)  # After -k has made its choice.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--short"):
        from support.selection import short_run

        chosen = short_run(items)
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """Each full collection would otherwise walk through all that the libraries have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def keep_bytecode(folder):
    """Where torch has none and may get none, every new process would compile it for seconds."""
    if sys.dont_write_bytecode and not Path(find_spec("torch").cached).exists():
        sys.dont_write_bytecode, sys.pycache_prefix = False, str(folder)
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(folder))


@pytest.fixture(scope="session")
def ranks():
    """Three rank processes that stay alive from test to test."""
    from support.pool import Pool

    with Pool(3) as pool:
        yield pool


@pytest.fixture(params=[0, 1, 2], ids="stage{}".format)
def stage(request):
    return request.param


@pytest.fixture(scope="session")
def four_ranks():
    """For hybrid sharding, which takes a rank count with a proper divisor."""
    from support.pool import Pool

    with Pool(4) as pool:
        yield pool


@pytest.fixture
def nothing_compiled(ranks):
    """The ranks outlive a test, and one that has compiled would overlap nothing."""
    from support.pool import forget_compiled_graphs

    ranks.run(3, forget_compiled_graphs)
