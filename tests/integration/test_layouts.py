"""Any layout hands off to any other: real ranks, gloo and NIXL, against a single process."""

import contextlib
import json
import sys

import pytest
import tokenizers

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import FREE_PORTS, Process, Server, assert_handed_off, eventually, up
from tests.support.workers import (
    WorkerProcess,
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    outputs,
    outputs_of_sequences,
)

GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
LENGTHS = [1, 15, 16, 17, 49, 65, 150]
SLOW_WORKER = sys.executable, "-m", "tests.support.slow_worker"
slow = pytest.mark.slow
PAIRS = [
    pytest.param("", "--tp 2", marks=slow),
    ("--tp 2", ""),
    ("--tp 2", "--tp 3"),
    pytest.param("", "--tp 4", marks=slow),
    pytest.param("--pp 2", "", marks=slow),
    ("", "--pp 2"),
    pytest.param("--pp 2", "--pp 3", marks=slow),
    pytest.param("--tp 2 --pp 2", "--tp 3", marks=slow),
    ("", "--block-size 64"),
    pytest.param("--block-size 64", "", marks=slow),
    ("--block-size 24", ""),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With biases, which are cut between the ranks too."""
    folder = tmp_path_factory.mktemp("biases")
    return save_tiny_checkpoint(folder, "llama", attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def workers(model):
    with Workers(model, "--peer-timeout 60") as start:
        yield start


@pytest.fixture
def requests(request):
    """New to every worker's cache. The last extends the one before, so only a part is missing."""
    prompts = [random_prompt(f"{request.node.name} {n}", n) for n in LENGTHS]
    return [(prompt, GREEDY) for prompt in [*prompts, prompts[-1][:140] + prompts[-2]]]


def single_process(model, requests, **settings):
    return outputs_of_sequences(generate(make_engine(model, **settings), requests))


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_tokens_equal_those_of_a_single_process(model, workers, requests, source, target):
    prefill, decode = workers("prefill", source), workers("decode", target)
    replies = decode.generate(requests, prefill)
    assert_all_handed_off(replies)
    assert outputs(replies) == single_process(model, requests)
    for worker in (prefill, decode):
        worker.wait_until_nothing_is_held()


@pytest.mark.parametrize("layout", ["--tp 3", "--pp 2"])
def test_output_is_bit_identical_alone_and_in_a_batch(workers, layout):
    sampled = [
        SamplingParams(max_tokens=8, seed=n, logprobs=0, temperature=n % 2) for n in range(16)
    ]
    # Shorter than a block, or the second run would compare the first one's cache with itself.
    requests = [(random_prompt(n, 1 + n % 15), params) for n, params in enumerate(sampled)]
    decode = workers("decode", layout)
    assert outputs(decode.generate(requests, at_once=16)) == outputs(decode.generate(requests))


def test_a_pipeline_that_runs_out_of_blocks_changes_no_bit(model, workers):
    params = SamplingParams(max_tokens=100, logprobs=0)
    requests = [(random_prompt(n, 20 + 7 * n), params) for n in range(12)]
    decode = workers("decode", "--pp 2 --kv-cache-gb 0.0003")
    replies = decode.generate(requests, workers("prefill", "--pp 2"), at_once=12)
    assert sum(reply.route.preemptions for reply in replies) > 0
    assert outputs(replies) == single_process(model, requests)
    decode.wait_until_nothing_is_held()


def test_replicated_ranks_are_read_over_grpc_and_verified(model, workers, requests):
    decode = workers("decode", "--pp 2 --block-size 5 --transport grpc")
    replies = decode.generate(requests, workers("prefill", "--tp 3 --verify-transfers"), at_once=4)
    assert_all_handed_off(replies, "grpc")
    assert outputs(replies) == single_process(model, requests)
    assert decode.describe().checksum_mismatches == 0


@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        *(
            pytest.param(d, marks=pytest.mark.slow)
            for d in ["fp8", "fp8_e5m2", "float16", "bfloat16"]
        ),
    ],
)
def test_narrow_pages_cross_layouts_unchanged(model, workers, requests, dtype):
    prefill = workers("prefill", f"--kv-dtype {dtype} --block-size 7 --verify-transfers")
    replies = workers("decode", f"--kv-dtype {dtype} --pp 2").generate(requests, prefill)
    assert_all_handed_off(replies)
    assert outputs(replies) == single_process(model, requests, kv_dtype=dtype)


def test_pages_are_converted_on_the_way_and_a_wider_cache_does_not_share_them(model, workers):
    narrow = "--kv-dtype int8 --block-size 7 --verify-transfers"
    for source, target, shared in [(narrow, "", False), ("", "--kv-dtype int8 --pp 2", True)]:
        requests = [(random_prompt(source, 100), SamplingParams(2, temperature=0, logprobs=0))]
        decode = workers("decode", target)
        replies = decode.generate(requests, workers("prefill", source))
        assert_all_handed_off(replies)
        exact = single_process(model, requests)
        assert outputs(replies) != exact
        assert_close_outputs(outputs(replies), exact, tolerance=0.1)
        [again] = decode.generate(requests)
        assert again.route.computed_prompt_tokens == (4 if shared else 100)


@slow
def test_smollm_with_its_three_kv_heads_crosses_from_tp_2_to_pp_2(smollm):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    texts = ["The capital of France is", "The river bends past the old mill, and then " * 8]
    requests = [(tokenizer.encode(text).ids, GREEDY) for text in texts]
    with Workers(smollm, "--dtype float32 --peer-timeout 60") as start:
        prefill, decode = start("prefill", "--tp 2"), start("decode", "--pp 2 --block-size 24")
        replies = decode.generate(requests, prefill)
    assert_all_handed_off(replies)
    assert outputs(replies) == single_process(smollm, requests, dtype="float32")


def test_up_gives_each_side_its_layout(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, "qwen3", tie_word_embeddings=True, head_dim=16)
    requests = [(random_prompt(0, 70), GREEDY)]
    flags = (
        "--prefill-tp 2 --decode-pp 2 --decode-block-size 9 --verify-transfers --kv-cache-gb 0.01"
    )
    with up(folder, *flags.split()) as server:
        reply = server.complete(requests[0][0], max_tokens=GREEDY.max_tokens, logprobs=0)
        prefill, decode = server.workers()
        assert "WARNING" not in server.process.output
    assert_handed_off(reply)
    [choice] = reply["choices"]
    output = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert [output] == single_process(folder, requests)
    one_replica = {"dp": 1, "ep": False}
    assert prefill["layout"] == one_replica | {
        "tp": 2,
        "pp": 1,
        "block_size": 16,
        "kv_dtype": "float32",
    }
    assert decode["layout"] == one_replica | {
        "tp": 1,
        "pp": 2,
        "block_size": 9,
        "kv_dtype": "float32",
    }
    assert len({*prefill["pids"], *decode["pids"]}) == 4
    assert prefill["numerics"] == decode["numerics"]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v3", (2, 1)),
        *(
            pytest.param(family, (4, 3, 2, 1), marks=slow)
            for family in ("llama", "nemotron_h", "qwen3_moe", "deepseek_v3")
        ),
    ],
)
def test_a_stream_that_fails_over_between_tp_sizes_keeps_every_bit(tmp_path, family, sizes):
    """Each worker but the last hands the stream on by dying."""
    folder, prompt = save_tiny_checkpoint(tmp_path, family), random_prompt(family, 40)
    (crawl := tmp_path / "crawl").touch()
    slowly = {"command": SLOW_WORKER, "env": {"CRAWL": str(crawl)}}
    with contextlib.ExitStack() as start:
        workers = [
            start.enter_context(WorkerProcess("decode", folder, f"--tp {size}", **slowly))
            for size in sizes
        ]
        addresses = ",".join(worker.worker_address() for worker in workers)
        router = Process("router", folder, *FREE_PORTS, "--decode-workers", addresses)
        server = Server(start.enter_context(router))
        eventually(lambda: {worker["state"] for worker in server.workers()} == {"ready"})
        options, chunks = {"max_tokens": 200, "temperature": 1, "seed": 1, "logprobs": 0}, []
        with server.stream(prompt, return_token_ids=True, **options) as response:
            for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
                chunks.append(chunk := json.loads(line.removeprefix("data: ")))
                if len(workers) == 1:
                    crawl.unlink(missing_ok=True)
                elif serving := next((one for one in workers if one.describe().steps > 3), None):
                    workers.remove(serving)
                    serving.popen.kill()
        assert chunk["splitserve"]["failovers"] == len(sizes) - 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    assert [(tokens, logprobs)] == single_process(folder, [(prompt, SamplingParams(**options))])
