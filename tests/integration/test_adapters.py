"""Adapters across a fleet of real processes, and in the library."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import splitserve
from splitserve.common.base.errors import StartupError
from splitserve.common.sampling.params import SamplingParams
from tests.support.adapters import AdaptedOracle, generate_with, install
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import make_engine, random_prompt
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    free_port,
    run_command,
    up,
)
from tests.support.workers import WorkerProcess, assert_close_outputs, outputs_of_sequences

ADMIN = {"Authorization": "Bearer boss"}
PROMPT = random_prompt("adapters", 50)


@pytest.fixture(scope="module")
def oracles(tiny, tmp_path_factory):
    return [AdaptedOracle(tiny, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


def expected(model, oracle, count=8):
    engine, params = make_engine(model), SamplingParams(count, temperature=0, logprobs=0)
    if oracle:
        install(engine, 0, oracle.adapter)
    placed = (oracle.adapter, 0) if oracle else (None, -1)
    return outputs_of_sequences(generate_with(engine, [(PROMPT, params, *placed)]))[0]


def output(*replies):
    choices = [choice for reply in replies for choice in reply["choices"]]
    return (
        [token for choice in choices for token in choice["token_ids"]],
        [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
    )


def complete(server, model, **options):
    return server.complete(PROMPT, model=model, max_tokens=8, logprobs=0, **options)


def load(server, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name}, headers=ADMIN)


def names(server):
    return {card["id"]: card["parent"] for card in server.http.get("/v1/models").json()["data"]}


class Fleet(contextlib.ExitStack):
    """One prefill worker of two stages, and two decode workers with two slots each."""

    def __init__(self, model, fixed, crawl):
        super().__init__()
        self.model, self.fixed, self.crawl = model, fixed, crawl
        self.ports = [free_port(), free_port()]
        self.prefill = self.enter_context(WorkerProcess("prefill", model, "--pp 2"))
        self.decoders = [self.decoder(port) for port in self.ports]
        for worker in self.decoders:
            worker.worker_address()
        self.server = self.router()

    def decoder(self, port):
        command, env = (sys.executable, "-m", "tests.support.slow_worker"), {"CRAWL": self.crawl}
        flags = f"--grpc-port {port} --max-loras 2 --block-size 8"
        return self.enter_context(
            WorkerProcess("decode", self.model, flags, command=command, env=env)
        )

    def router(self):
        decoders = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        flags = ["--prefill-workers", self.prefill.worker_address(), "--decode-workers", decoders]
        flags += ["--served-model-name=base", "--admin-key=boss", "--disagg=always"]
        flags += ["--lora", f"fixed={self.fixed}"]
        return Server(self.enter_context(Process("router", self.model, *FREE_PORTS, *flags)))


@pytest.fixture(scope="module")
def fleet(tiny, oracles, tmp_path_factory):
    crawl = str(tmp_path_factory.mktemp("flags") / "crawl")
    with Fleet(tiny, oracles[0].folder, crawl) as fleet:
        yield fleet


def test_an_adapter_is_handed_off_exactly_and_shares_no_block_with_its_base(fleet, tiny, oracles):
    for name, oracle in ("base", None), ("fixed", oracles[0]):
        reply = complete(fleet.server, name)
        assert_handed_off(reply)
        assert (reply["model"], output(reply)) == (name, expected(tiny, oracle))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    greedy = SamplingParams(8, temperature=0)
    assert_close_outputs([output(reply)], oracles[0].outputs([(PROMPT, greedy)]))
    assert names(fleet.server) == {"base": None, "fixed": "base"}
    with splitserve.Client(fleet.server.grpc) as client:
        result = client.generate(PROMPT, lora="fixed", max_tokens=8, temperature=0, ignore_eos=True)
    assert result.choices[0].token_ids == output(reply)[0]


def test_requests_go_to_the_worker_that_holds_their_adapter(fleet):
    replies = [fleet.server.complete([n], model="fixed", max_tokens=1) for n in range(3, 23)]
    holders = {worker.describe().id for worker in fleet.decoders if worker.describe().adapters}
    assert {reply["splitserve"]["decode_worker"] for reply in replies} == holders
    assert len(holders) == 1


def test_every_router_learns_of_a_name_and_a_reused_one_finds_no_old_block(
    fleet, tiny, oracles, tmp_path
):
    first = fleet.server
    assert (
        load(first, "mine", shutil.copytree(oracles[1].folder, tmp_path / "a")).status_code == 200
    )
    second = fleet.router()
    assert output(complete(second, "mine")) == expected(tiny, oracles[1])

    shutil.copytree(oracles[2].folder, tmp_path / "a", dirs_exist_ok=True)
    assert "load_inplace" in load(second, "mine", tmp_path / "a").json()["error"]["message"]
    assert load(second, "mine", tmp_path / "a", load_inplace=True).status_code == 200
    replaced = expected(tiny, oracles[2])
    assert output(complete(second, "mine")) == replaced
    body = {"model": "mine", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    eventually(
        lambda: (
            (reply := first.http.post("/v1/completions", json=body)).is_success
            and output(reply.json()) == replaced
        )
    )

    assert unload(first, "mine").status_code == 200
    eventually(lambda: "mine" not in names(second))
    assert second.http.post("/v1/completions", json=body).status_code == 404
    assert unload(second, "mine").status_code == 404


def test_what_cannot_be_loaded_is_refused_by_name_and_harms_nothing(fleet, tiny, oracles, tmp_path):
    server = fleet.server
    other = AdaptedOracle(save_tiny_checkpoint(tmp_path / "m", "llama", hidden_size=48), tmp_path)
    deeper = save_tiny_checkpoint(tmp_path / "deep", "llama", num_hidden_layers=4)
    for name, folder, param, said in [
        ("x", other.folder, "lora_path", "and this model has"),
        ("x", AdaptedOracle(deeper, tmp_path / "d").folder, "lora_path", "adapts model.layers.3."),
        ("x", tmp_path / "missing", "lora_path", "neither a folder"),
        ("x", "/a\0", "lora_path", "printable"),
        ("fixed", oracles[1].folder, "lora_name", "given at start"),
        ("base", oracles[1].folder, "lora_name", "given at start"),
        ("a b", oracles[1].folder, "lora_name", "without spaces"),
    ]:
        error = load(server, name, folder).json()["error"]
        assert (error["param"], said in error["message"]) == (param, True), error
    for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        assert server.http.post(path, json={"lora_name": "fixed"}).status_code == 401
    assert "x" not in names(server)
    assert output(complete(server, "fixed", cache_salt="new")) == expected(tiny, oracles[0])


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_stream_keeps_its_adapter_when_that_is_unloaded_and_its_worker_goes(
    fleet, tiny, oracles, how
):
    server, chunks = fleet.server, []
    eventually(lambda: {worker["state"] for worker in server.workers()} == {"ready"})
    assert load(server, how, oracles[1].folder).status_code == 200
    (crawl := Path(fleet.crawl)).touch()
    options = {"model": how, "max_tokens": 150, "logprobs": 0, "return_token_ids": True}
    with server.stream(PROMPT, **options) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            chunks.append(json.loads(line.removeprefix("data: ")))
            if len(chunks) == 2:
                unload(server, how)
                [at] = (n for n, worker in enumerate(fleet.decoders) if worker.describe().running)
                getattr(fleet.decoders[at].popen, how)()
            elif len(chunks) == 25:
                crawl.unlink()
    assert output(*chunks) == expected(tiny, oracles[1], 150)
    assert chunks[-1]["splitserve"]["failovers" if how == "kill" else "migrations"] == 1
    fleet.decoders[at].popen.wait(60)
    fleet.decoders[at] = fleet.decoder(fleet.ports[at])


def test_up_takes_vllms_flags_or_ours_and_refuses_an_adapter_that_does_not_fit(tiny, oracles):
    flags = [f"--lora={name}={oracle.folder}" for name, oracle in zip("ab", oracles, strict=False)]
    with up(tiny, *flags, "--prefill=0", "--kv-cache-gb=0.01", "--max-loras=1") as server:
        for name, oracle in zip("aba", [*oracles[:2], oracles[0]], strict=True):
            assert output(complete(server, name)) == expected(tiny, oracle)
    vllms = "--enable-lora", "--lora-modules", f"a={oracles[0].folder}", "--max-lora-rank", "2"
    result = run_command("serve", tiny, "--port", "0", "--kv-cache-gb=0.01", *vllms)
    assert result.returncode == 1
    assert re.search(r"error: --lora a: .* --max-lora-rank 4", result.stderr)


def test_the_library_loads_and_unloads_them(tiny, oracles):
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "progress": False}
    settings = {"lora": {"a": oracles[0].folder}, "kv_cache_gb": 0.01, "threads": 1}
    with splitserve.LLM(tiny, **settings) as llm:
        llm.load_lora_adapter("b", oracles[1].folder)
        for name, oracle in (None, None), ("a", oracles[0]), ("b", oracles[1]):
            [result] = llm.generate(PROMPT, lora=name, **options)
            assert list(result.choices[0].token_ids) == expected(tiny, oracle)[0]
        llm.unload_lora_adapter("b")
        [result] = llm.generate(PROMPT, lora="b", **options)
        assert isinstance(result.error, splitserve.UnknownModelError)
    with pytest.raises(StartupError, match=r"--lora a: .* has rank 4"):
        splitserve.LLM(tiny, **settings, max_lora_rank=1)
