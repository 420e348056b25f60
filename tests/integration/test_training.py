"""A trainer's orders to a fleet of real processes, and to the library."""

import base64
import contextlib
import io
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import splitserve
from splitserve.common.sampling.params import SamplingParams
from tests.support.adapters import AdaptedOracle
from tests.support.checkpoints import retrained, save_tiny_checkpoint, sharded
from tests.support.engines import make_engine, random_prompt, sequence_of
from tests.support.oracle import Oracle
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    free_port,
    up,
)
from tests.support.workers import WorkerProcess, outputs_of_sequences

PROMPT, LENGTH = random_prompt("training", 40), 120
SLOWLY = sys.executable, "-m", "tests.support.slow_worker"


def fresh(model, count=LENGTH, given=()):
    """What a new engine generates after the tokens that are `given`."""
    engine, params = make_engine(model), SamplingParams(count, temperature=0, logprobs=0)
    engine.add(sequence := sequence_of(PROMPT, params, choices={0: list(given)}))
    while engine.step().chunks:
        pass
    return outputs_of_sequences([sequence])[0]


def output(*replies):
    choices = [choice for reply in replies for choice in reply["choices"]]
    return (
        [token for choice in choices for token in choice["token_ids"]],
        [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
    )


def complete(server, **options):
    return server.complete(PROMPT, max_tokens=8, logprobs=0, **options)


def order(server, path, **body):
    response = server.http.post(path, json=body or None)
    assert response.status_code == 200, response.text
    return response.json()


def update(server, folder, **fields):
    return order(server, "/update_weights", weight_dir=str(folder), **fields)["weight_version"]


class Fleet(contextlib.ExitStack):
    def __init__(self, model, folder, decode_flags=""):
        super().__init__()
        self._decode_flags = decode_flags
        self.model, self.folder, self.crawl, self._serial = model, folder, folder / "crawl", 0
        self.current, self.port = model, free_port()
        self.prefill = self.enter_context(WorkerProcess("prefill", model, "--tp 2"))
        self.start_decode()
        self.decode.worker_address()
        self.server = self.router()
        self.threads = self.enter_context(ThreadPoolExecutor())

    def start_decode(self):
        flags, env = f"--grpc-port {self.port} {self._decode_flags}", {"CRAWL": str(self.crawl)}
        worker = WorkerProcess("decode", self.model, flags, command=SLOWLY, env=env)
        self.decode = self.enter_context(worker)

    def router(self):
        flags = ["--prefill-workers", self.prefill.worker_address(), "--disagg=always"]
        flags += ["--decode-workers", f"127.0.0.1:{self.port}"]
        return Server(self.enter_context(Process("router", self.model, *FREE_PORTS, *flags)))

    def train(self):
        self._serial += 1
        before, self.current = self.current, self.folder / str(self._serial)
        retrained(self.model, self.current, self._serial)
        return before, self.current

    @contextlib.contextmanager
    def streaming(self, server=None):
        """Gives a list, which holds all the stream's events once the block has ended."""
        self.crawl.touch()
        options = {"max_tokens": LENGTH, "logprobs": 0, "return_token_ids": True}
        with (server or self.server).stream(PROMPT, **options) as response:
            lines = (line for line in response.iter_lines() if line.startswith("data: {"))
            events = (json.loads(line.removeprefix("data: ")) for line in lines)
            yield (seen := [next(events), next(events)])
            self.crawl.unlink(missing_ok=True)
            seen += events


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    with Fleet(tiny, tmp_path_factory.mktemp("training")) as fleet:
        yield fleet


def test_open_requests_finish_first_and_then_the_output_is_that_of_a_fresh_start(fleet):
    server, (old, new) = fleet.server, fleet.train()
    before = complete(server)["splitserve"]["weight_version"]
    with fleet.streaming() as events:
        updating = fleet.threads.submit(update, server, new)
        eventually(lambda: server.workers("prefill")[0]["weight_version"] != before)
        waiting = fleet.threads.submit(complete, server)
    assert output(*events) == fresh(old)
    route = events[-1]["splitserve"]
    assert (route["weight_version"], route["weight_changes"]) == (before, [])
    for reply in waiting.result(), complete(server, cache_salt="new"):
        assert_handed_off(reply)
        assert (output(reply), reply["splitserve"]["weight_version"]) == (
            fresh(new, 8),
            updating.result(),
        )
    assert updating.result() == make_engine(new).info.identity.version


@pytest.mark.parametrize("paused", [False, True], ids=["keep", "as prime-rl asks"])
def test_a_stream_on_another_router_goes_on_and_says_which_weights_made_which_tokens(fleet, paused):
    server, (old, new) = fleet.server, fleet.train()
    with fleet.streaming(fleet.router()) as events:
        if paused:
            order(server, "/pause?mode=keep&clear_cache=false")
            version = update(server, new)
            order(server, "/resume")
        else:
            version = update(server, new, mode="keep")
    route, (tokens, logprobs) = events[-1]["splitserve"], output(*events)
    [change] = route["weight_changes"]
    at = change["position"]
    assert (change["weight_version"], route["failovers"], 0 < at < LENGTH) == (version, 0, True)
    assert (tokens[:at], logprobs[:at]) == fresh(old, at)
    assert (tokens[at:], logprobs[at:]) == fresh(new, given=tokens[:at])


def test_open_requests_can_be_aborted(fleet):
    with fleet.streaming() as events:
        update(fleet.server, fleet.train()[1], mode="abort")
    assert events[-1]["error"]["code"] == "request_aborted"
    assert output(complete(fleet.server)) == fresh(fleet.current, 8)


@pytest.mark.parametrize(("begin", "end"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
def test_a_hold_keeps_old_and_new_requests_and_changes_no_bit(fleet, begin, end):
    server = fleet.server
    with fleet.streaming() as events:
        order(server, begin)
        waiting = fleet.threads.submit(complete, server)
        steps = fleet.decode.describe().steps
        assert not wait([waiting], timeout=0.5).done
        assert (fleet.decode.describe().steps, server.http.get("/health").status_code) == (
            steps,
            200,
        )
        states = {worker["state"] for worker in server.workers()}
        assert states == {"suspended" if begin == "/sleep" else "ready"}
        order(server, end)
    assert output(*events) == fresh(fleet.current)
    assert output(waiting.result()) == fresh(fleet.current, 8)


def test_weights_change_during_a_sleep_and_adapters_load_again_on_top(fleet, tmp_path):
    server, oracle = fleet.server, AdaptedOracle(fleet.model, tmp_path)
    body = {"lora_name": "a", "lora_path": str(oracle.folder)}
    for _ in range(2):  # this route replaces
        assert server.http.post("/load_lora_adapter", json=body).status_code == 200
    order(server, "/sleep?level=1")
    update(server, new := fleet.train()[1])
    order(server, "/wake_up")
    with splitserve.LLM(new, lora={"a": oracle.folder}, kv_cache_gb=0.01, threads=1) as llm:
        [result] = llm.generate(PROMPT, lora="a", max_tokens=8, temperature=0, ignore_eos=True)
    assert output(complete(server, model="a"))[0] == list(result.choices[0].token_ids)


def test_a_failed_update_names_its_cause_and_leaves_the_fleet_serving(fleet, tmp_path):
    server = fleet.server
    other = save_tiny_checkpoint(tmp_path / "other", "qwen3")
    cut = retrained(fleet.model, tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    for body, param, said in [
        ({"weight_dir": str(other)}, "weight_dir", "describes another model"),
        ({"weight_dir": str(cut.parent)}, "weight_dir", "truncated"),
        ({"weight_dir": str(tmp_path / "missing")}, "weight_dir", "is not a folder"),
        ({"weight_dir": "offers:a@b"}, "weight_dir", "cannot begin with"),
        ({"weight_dir": None}, "weight_dir", "set one of"),
        ({"weight_dir": str(other), "mode": "soon"}, "mode", "keep"),
    ]:
        error = server.http.post("/update_weights", json=body).json()["error"]
        assert (error["param"], said in error["message"]) == (param, True), error
    assert server.http.post("/pause?mode=soon").status_code == 400
    assert output(complete(server)) == fresh(fleet.current, 8)


def test_the_prefix_cache_can_be_emptied(fleet):
    def cached():
        return complete(fleet.server)["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    fleet.server.wait_until_nothing_is_held()
    order(fleet.server, "/reset_prefix_cache")
    assert cached() == 0


def test_a_worker_that_is_killed_in_the_midst_of_an_update_comes_back_on_the_new_weights(fleet):
    server, (_, new) = fleet.server, fleet.train()
    before = server.workers("prefill")[0]["weight_version"]
    with fleet.streaming() as events:
        updating = fleet.threads.submit(update, server, new)
        eventually(lambda: server.workers("prefill")[0]["weight_version"] != before)
        fleet.decode.popen.kill()  # while it waits for the stream to finish
        version = updating.result()
        fleet.start_decode()
    [change] = events[-1]["splitserve"]["weight_changes"]
    tokens, logprobs = output(*events)
    assert (tokens[(at := change["position"]) :], logprobs[at:]) == fresh(new, given=tokens[:at])
    reply = complete(server, cache_salt="after")
    assert_handed_off(reply)
    assert (output(reply), reply["splitserve"]["weight_version"]) == (fresh(new, 8), version)


def test_a_worker_that_cannot_find_the_weights_stays_out_until_the_next_update(fleet):
    server = fleet.server
    shutil.rmtree(fleet.current)
    fleet.decode.popen.kill()
    fleet.decode.popen.wait()
    fleet.start_decode()
    eventually(
        lambda: "cannot load the fleet's weights" in str(server.workers("decode")[0]["problem"])
    )
    assert server.http.get("/health").status_code == 503
    order(server, "/pause")
    order(server, "/resume")
    update(server, new := fleet.train()[1])
    assert output(complete(server)) == fresh(new, 8)


def test_a_trainer_of_two_ranks_pushes_its_tensors_and_a_restarted_worker_reads_them_again(fleet):
    server, (_, new) = fleet.server, fleet.train()
    with contextlib.ExitStack() as offers:
        ranks = [offers.enter_context(splitserve.WeightOffer(part)) for part in sharded(new, 2)]
        addresses = [rank.address for rank in ranks]
        error = server.http.post("/update_weights", json={"offers": addresses[:1]}).json()["error"]
        assert (error["param"], "a gap or an overlap" in error["message"]) == ("offers", True)
        version = order(server, "/update_weights", offers=addresses)["weight_version"]
        assert output(complete(server)) == fresh(new, 8)
        fleet.decode.popen.kill()
        fleet.decode.popen.wait()
        fleet.start_decode()
        reply = complete(server, cache_salt="after")
        assert (output(reply), reply["splitserve"]["weight_version"]) == (fresh(new, 8), version)
    for body in {"offers": addresses}, {"offers": ["/etc"]}:
        response = server.http.post("/update_weights", json=body)
        assert (response.status_code, addresses[0][:32] in response.text) == (400, False)
    assert output(complete(server)) == fresh(new, 8)


def test_back_on_its_own_weights_a_fleet_takes_others_from_a_restart(tiny, tmp_path):
    with Fleet(tiny, tmp_path) as fleet:
        update(fleet.server, new := fleet.train()[1])
        update(fleet.server, tiny)
        assert output(complete(fleet.server)) == fresh(tiny, 8)
        fleet.decode.popen.kill()
        fleet.decode.popen.wait()
        fleet.model = new
        fleet.start_decode()
        assert output(complete(fleet.server)) == fresh(new, 8)


def test_an_update_whose_files_vanish_before_a_load_in_place_is_taken_back(tiny, tmp_path):
    with Fleet(tiny, tmp_path, "--kv-cache-gb=0.01 --cpu-memory-utilization=1e-9") as fleet:
        server, (old, new) = fleet.server, fleet.train()
        before = server.workers("prefill")[0]["weight_version"]
        with fleet.streaming():
            body = {"weight_dir": str(new)}
            updating = fleet.threads.submit(server.http.post, "/update_weights", json=body)
            eventually(lambda: server.workers("prefill")[0]["weight_version"] != before)
            shutil.rmtree(new)
        assert "taken back" in updating.result().json()["error"]["message"]
        assert output(complete(server)) == fresh(old, 8)


def test_routed_experts_are_those_of_transformers_on_every_route(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, "deepseek_v3")
    flags = "--prefill-pp=3", "--decode-tp=2", "--disagg=always", "--kv-cache-gb=0.01"
    with up(folder, *flags, "--enable-return-routed-experts", "--speculate=ngram") as server:
        plain = complete(server, n=2, temperature=1, seed=1)
        reply = complete(server, n=2, temperature=1, seed=1, return_routed_experts=True)
        assert_handed_off(reply)
        with splitserve.Client(server.grpc) as client:
            result = client.generate(PROMPT, max_tokens=1, return_routed_experts=True)
    assert output(reply) == output(plain)
    for choice in reply["choices"]:
        routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert routes.tolist() == Oracle(folder).routes(PROMPT + choice["token_ids"][:-1])
    assert result.choices[0].logprobs[0].routed_experts == routes[len(PROMPT) - 1].tolist()


def test_routed_experts_need_their_flag(fleet):
    body = {"prompt": PROMPT, "return_routed_experts": True}
    reply = fleet.server.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "return_routed_experts")
    assert "--enable-return-routed-experts" in reply.text


def test_prime_rls_rollouts_have_tokens_and_their_logprobs(fleet):
    sampling = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    sampling |= {"prompt_logprobs": 1, "skip_special_tokens": False, "stop_token_ids": []}
    reply = order(
        fleet.server, "/inference/v1/generate", token_ids=PROMPT, sampling_params=sampling
    )
    [choice], (tokens, logprobs) = reply["choices"], fresh(fleet.current, 8)
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens, "length")
    scores = [(entry["token"], entry["logprob"]) for entry in choice["logprobs"]["content"]]
    assert scores == [(f"token_id:{t}", value) for t, value in zip(tokens, logprobs, strict=True)]
    first, *scored = reply["prompt_logprobs"]
    refusal = fleet.server.http.post("/inference/v1/generate", json={"token_ids": [-1]})
    assert refusal.json()["error"]["param"] == "token_ids"
    assert (first, [int(next(iter(entry))) for entry in scored]) == (None, PROMPT[1:])


def test_replicas_that_share_experts_switch_together_and_only_an_admin_may_ask(tmp_path):
    old = save_tiny_checkpoint(tmp_path / "old", "qwen3_moe")
    flags = "--prefill=0", "--dp=2", "--ep", "--kv-cache-gb=0.02", "--admin-key=boss"
    with up(old, *flags, "--logprobs-mode=processed_logprobs") as server:
        for path in ["update_weights", "pause", "resume", "sleep", "wake_up", "reset_prefix_cache"]:
            assert server.http.post(f"/{path}").status_code == 401
        assert server.http.post("/load_lora_adapter").status_code == 401
        assert output(complete(server, temperature=1, top_k=1))[1] == [0] * 8
        server.http.headers["Authorization"] = "Bearer boss"
        update(server, new := retrained(old, tmp_path / "new"))
        with ThreadPoolExecutor() as threads:
            options = {"logprobs_mode": "raw_logprobs"}
            replies = threads.map(
                lambda n: complete(server, cache_salt=str(n), **options), range(6)
            )
            assert list(map(output, replies)) == [fresh(new, 8)] * 6


@pytest.mark.anyio
async def test_the_library_pauses_switches_and_goes_on(tiny, tmp_path):
    new = retrained(tiny, tmp_path / "new")
    options = {"temperature": 0, "ignore_eos": True}
    async with splitserve.AsyncLLM(tiny, kv_cache_gb=0.01, threads=1, tp=2) as llm:
        async with llm.stream(PROMPT, max_tokens=900, **options) as stream:
            tokens = list((await anext(aiter(stream))).token_ids)
            await llm.pause()
            with pytest.raises(splitserve.UnavailableError, match="paused"):
                await llm.generate(PROMPT)
            version = await llm.update_weights(new)
            await llm.resume()
            result = await stream.result()
        [(_, at, changed_to)] = result.route.weight_changes
        tokens = list(result.choices[0].token_ids)
        assert (changed_to, tokens[:at]) == (version, fresh(tiny, at)[0])
        assert tokens[at:] == fresh(new, 900, tokens[:at])[0]
        await llm.sleep()
        await llm.wake_up()
        await llm.reset_prefix_cache()
        result = await llm.generate(PROMPT, max_tokens=8, **options)
        assert (list(result.choices[0].token_ids), result.usage.cached_tokens) == (
            fresh(new, 8)[0],
            0,
        )
