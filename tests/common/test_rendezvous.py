import asyncio
from datetime import timedelta

import pytest
from torch import distributed

from splitserve.common.base.errors import RankError, StartupError
from splitserve.common.config.settings import ServiceCredentials, WorkerSettings
from splitserve.common.parallel.mesh import join_mesh
from splitserve.common.parallel.rendezvous import serving_rendezvous
from splitserve.common.parallel.store import LeaderStore
from splitserve.common.rpc.channels import secure_services
from splitserve.common.rpc.tls import SERVICE_NAME
from tests.support.certificates import issue
from tests.support.processes import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_credentials_are_left_behind():
    yield
    secure_services(ServiceCredentials())


def mutual_tls(folder):
    pems = issue(folder, SERVICE_NAME)
    return {"service_tls_cert": pems.cert, "service_tls_key": pems.key, "service_tls_ca": pems.ca}


@pytest.mark.parametrize("lock", ["a token of its own", "the service token", "mutual TLS"])
async def test_only_a_rank_with_the_secret_joins(lock, tmp_path, monkeypatch):
    monkeypatch.setattr("splitserve.common.parallel.mesh._GREETINGS", 1)
    port, token, ours, theirs = free_port(), None, {}, {}
    if lock == "a token of its own":
        token = "sesame"
    elif lock == "the service token":
        ours, theirs = {"service_token": "sesame"}, {"service_token": "guess"}
    else:
        ours, theirs = mutual_tls(tmp_path / "a"), mutual_tls(tmp_path / "b")
    settings = WorkerSettings(model="m", tp=2, leader=f"127.0.0.1:{port}", join_timeout=60)

    def meet(rank, token):
        return join_mesh("decode", settings, rank, token).exchange("ranks", rank, int)

    secure_services(ServiceCredentials(**ours))
    async with serving_rendezvous("127.0.0.1", port, token):
        for credentials in ({}, theirs):
            secure_services(ServiceCredentials(**credentials))
            with pytest.raises(StartupError, match=r"the leader at .* the same --service-\* flags"):
                await asyncio.to_thread(meet, 1, None)
        secure_services(ServiceCredentials(**ours))
        both = await asyncio.gather(*(asyncio.to_thread(meet, rank, token) for rank in (0, 1)))
    assert both == [[0, 1], [0, 1]]


async def test_the_store_does_what_torch_asks_of_one_and_says_when_the_leader_is_gone():
    port = free_port()
    store = LeaderStore(f"127.0.0.1:{port}", "sesame", timeout=60)
    prefixed = distributed.PrefixStore("group", store)  # so that the calls come from C++

    def use():
        prefixed.set("a", b"\x00\xff")
        assert prefixed.clone().multi_get(["a"]) == [b"\x00\xff"]
        assert (prefixed.add("n", 2), prefixed.add("n", 3), prefixed.get("n")) == (2, 5, b"5")
        assert (prefixed.check(["a", "n"]), prefixed.check(["a", "b"])) == (True, False)
        with pytest.raises(distributed.DistStoreError, match="group/b"):
            prefixed.wait(["a", "b"], timedelta(milliseconds=10))

    async with serving_rendezvous("127.0.0.1", port, "sesame"):
        await asyncio.to_thread(use)
    with pytest.raises(RankError, match="the leader went away"):
        await asyncio.to_thread(prefixed.get, "b")
