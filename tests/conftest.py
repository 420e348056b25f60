import huggingface_hub.constants
import pytest
import torch
from hypothesis import HealthCheck, settings

from splitserve.common.checkpoint.files import Checkpoint
from tests.support.checkpoints import SMOLLM, save_tiny_checkpoint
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
torch.set_num_threads(1)  # its threads spin, and crawl while another test has the cores


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Only tests that ask for a GPU use one. Of the user's caches, only the hub's is used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLITSERVE_DEVICE", "cpu")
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
