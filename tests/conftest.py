import asyncio
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from hypothesis import HealthCheck, settings

from splitserve.common.checkpoint.files import Checkpoint
from tests.support.checkpoints import SMOLLM, save_tiny_checkpoint
from tests.support.event_loops import DropLateCompletions
from tests.support.processes import TINY_STACK_FLAGS, up
from tests.support.speculation import Models

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
asyncio.set_event_loop_policy(DropLateCompletions())
torch.set_num_threads(1)  # its threads spin, and crawl while another test has the cores

# They start first, the longest of all at the top, so that a parallel run ends evenly.
LONGEST = [
    "docker/test_containers.py",
    "integration/test_install.py",
    "integration/test_routing.py",
    "integration/test_chaos.py",
    "helm/test_install.py",
    "kernels/triton_ops",
    "integration",
    "decode_service",
    "helm",
    "scripts",
]
# What `--quick` runs: the logic of the router and the engine, and both APIs of a real stack.
QUICK = [
    "router",
    "protos",
    "common/test_cache_groups.py",
    "common/test_engine.py",
    "common/test_models.py",
    "common/test_scheduler.py",
    "integration/test_apis.py",
    "splitserve/test_docs.py",
]
TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the tests to run after each edit")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.is_file():
        return not any(collection_path.is_relative_to(TESTS / path) for path in QUICK) or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def rank(file):
        return next((n for n, path in enumerate(LONGEST) if file.is_relative_to(TESTS / path)), 99)

    ranks = {file: rank(file) for file in {item.path for item in items}}
    items.sort(key=lambda item: ranks[item.path])


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Only tests that ask for a GPU use one. Of the user's caches, only the hub's is used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLITSERVE_DEVICE", "cpu")
        patch.setenv("GRPC_VERBOSITY", "ERROR")  # as commands do, too late for the fork server
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def smollm():
    checkpoint = Checkpoint.locate(SMOLLM)
    checkpoint.weight_files()
    return checkpoint.folder


@pytest.fixture(scope="session")
def stack(tiny):
    """Disaggregated over NIXL, with small chunks and pools so that ordinary loads strain both.

    No process of it is a fork, so that most tests run the command line just as a user does.
    """
    flags = ["--disagg", "always", "--served-model-name", "tiny", *TINY_STACK_FLAGS]
    with up(tiny, *flags, from_scratch=True) as server:
        yield server


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Small targets, and what to give `--speculate` for them."""
    return Models(tmp_path_factory.mktemp("models"))
