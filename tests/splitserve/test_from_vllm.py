"""vLLM's flags, and its way of using `LLM`."""

import json
import pickle
import re
import shlex

import httpx
import pytest

import splitserve
from splitserve import LLM, SamplingParams, StructuredOutputsParams, TokensPrompt
from splitserve.cli import COMMANDS, build_parser
from splitserve.cli.flags import read_settings
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import flag_name
from splitserve.from_vllm import advice
from splitserve.from_vllm.options import OPTIONS
from splitserve.offline import settings as offline
from tests.support.processes import Process, Server
from tests.support.programs import REPOSITORY

DRAFT = '{"model": "org/small", "num_speculative_tokens": 5, "draft_tensor_parallel_size": 1}'


def parsed(command_line, **environ):
    args = build_parser().parse_args(shlex.split(command_line))
    return read_settings(args.command.schema, args, environ)


def assert_means(vllms, ours, **environ):
    expected = parsed(f"up m --prefill 0 --grpc-port 0 {ours}")
    assert parsed(f"serve {vllms}", **environ).model_dump() == expected.model_dump()


def refusal(command_line, capsys):
    try:
        parsed(command_line)
    except StartupError as error:
        return str(error)
    except SystemExit:
        return capsys.readouterr().err
    pytest.fail("it was taken")


@pytest.mark.parametrize(
    ("vllms", "ours"),
    [
        ("--port 81 --host ::1", "--http-port 81 --host ::1"),
        ("-tp 2 -pp=3 --data_parallel_size=4 -ep", "--tp 2 --pp 3 --dp 4 --ep"),
        ("--tensor-parallel-size 8 --enable-expert-parallel", "--tp 8"),
        ("--max-num-seqs 7 --max_num_batched_tokens 2K", "--max-running 7 --max-batch-tokens 2048"),
        ("--max-model-len 32k --dtype half", "--max-model-len 32000 --dtype float16"),
        ("--max-model-len 32K --dtype bfloat16", "--max-model-len 32768 --dtype bfloat16"),
        ("--max-model-len 4.1k --kv-cache-dtype fp8", "--max-model-len 4100 --kv-dtype fp8"),
        ("--max-model-len -1 --gpu_memory_utilization 0.5", "--gpu-memory-utilization 0.5"),
        ("--kv-cache-memory-bytes 3G --tp 2 -dp 2", "--kv-cache-gb 12 --tp 2 --dp 2"),
        ("--kv-offloading-size 5 -tp 4 -dp 2", "--host-cache-gb 10 --tp 4 --dp 2"),
        ("--enforce-eager --no-async-scheduling", "--no-cuda-graphs --overlap-steps off"),
        ("--no-enforce-eager -q awq_marlin --load-format safetensors", ""),
        ("--quantization fp8 --load-format dummy", "--quantize fp8 --load-format random"),
        ("--api-key k_1 --served_model_name a_b", "--api-key k_1 --served-model-name a_b"),
        ("--ssl-certfile c --ssl-keyfile k", "--tls-cert c --tls-key k"),
        ("--enable-auto-tool-choice --tool-call-parser llama3_json", "--tool-format llama3"),
        ("--tool-call-parser qwen3_xml", "--tool-format qwen3_coder"),
        ("--tool-call-parser openai", "--tool-format harmony"),
        ("--trust-remote-code --enable-prefix-caching --reasoning-parser qwen3", ""),
        ("--otlp-traces-endpoint grpc://127.0.0.1:1", "--otlp-endpoint http://127.0.0.1:1"),
        (f"--speculative-config '{DRAFT}'", "--speculate draft:org/small --speculate-tokens 5"),
        ("""-sc '{"method": "qwen3_next_mtp"}'""", "--speculate mtp"),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", "--speculate ngram"),
        ("""-sc '{"model": "org/EAGLE3-x"}'""", "--speculate eagle3:org/EAGLE3-x"),
        ("--speculative_config.method=mtp --spec-tokens 2", "--speculate mtp --speculate-tokens 2"),
        ("--prefill 2 --grpc-port 9 --tp 3 -tp 4", "--prefill 2 --grpc-port 9 --tp 3"),
    ],
)
def test_a_flag_of_vllms_means_what_ours_does(vllms, ours):
    assert_means(f"m {vllms}", ours)


def test_flags_win_over_a_config_file_which_wins_over_variables(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "model: m\nport: 81\nmax_num_seqs: 3\nenforce-eager: true\nenable-lora: false\n"
        "served-model-name: [n]\nspeculative-config: {method: mtp}\nallowed-origins: ['*']\n"
    )
    ours = "--http-port 82 --max-running 3 --no-cuda-graphs --served-model-name n --speculate mtp"
    environ = {"SPLITSERVE_MAX_RUNNING": "9", "VLLM_API_KEY": "key"}
    ours += " --allowed-origins * --api-key key"
    assert_means(f"--port 82 --config {config}", ours, **environ)
    assert parsed("up m", **environ).api_key is None


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("serve m --max-num-seqs 0", "--max-num-seqs cannot be '0'"),
        ("serve m --max-model-len 1.5K", "--max-model-len cannot be '1.5K'.*32k"),
        ("serve m --kv-cache-dtype nvfp4", "--kv-cache-dtype cannot be 'nvfp4'.*fp8_e5m2"),
        ("serve m -tp x --kv-cache-memory-bytes 1G", "--tensor-parallel-size cannot be 'x'"),
        ("serve m --served-model-name a b", "--served-model-name .* takes one value"),
        ("serve m -q bitsandbytes", "--quantize has int4"),
        ("serve m --no-enable-prefix-caching", "cannot be off: .*cache_salt"),
        ("serve m --distributed-executor-backend ray", "cannot be 'ray'"),
        ("serve m -sc mtp", "must be a JSON object"),
        ("serve m --spec-method eagle --spec-model x", "must be ngram, mtp, draft_model or eagle3"),
        ("serve m --spec-method eagle3", "needs a model"),
        ("serve m --spec-method mtp --speculative-config.tree 1", "tree is not supported"),
        ("serve m --config absent.yaml", "cannot read the file of --config: No such file"),
        ("serve m --swap_space 4", "`splitserve serve` has no --swap-space. Use --host-cache-gb."),
        ("serve m --lora-dtype=half", "has no --lora-dtype. Adapters have only --lora"),
        ("serve m -O3", "has no -O3. .*--no-cuda-graphs"),
        ("serve m --compilation-config.mode 3", "has no --compilation-config. "),
        ("serve m --nnodes 2", "Start `splitserve decode` on each host"),
        ("serve m --tensor-parallel 2", "unrecognized arguments: --tensor-parallel "),
        ("up m --port 80", "`splitserve up` has no --port. Use --http-port."),
        ("decode -tp 2 m", "has no -tp. Use --tp."),
        ("decode m --port 80", "Ours is --http-port, of `splitserve up`"),
        ("up m --enable-prefix-caching", "Drop it: the prefix cache is always on"),
        ("up m --metrics-port 1", "unrecognized arguments"),
    ],
)
def test_a_refusal_says_what_to_do(command_line, message, capsys):
    assert re.search(message, refusal(command_line, capsys))


@pytest.mark.parametrize(
    "config", ["api-key: [sesame, sesame2]", "api-kye: sesame", "api-key: sesame: a", "- sesame"]
)
def test_no_refusal_quotes_a_key_from_the_config_file(config, tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text(config)
    assert "sesame" not in refusal(f"serve m --config {path}", capsys)


def test_advice_names_only_flags_that_exist_and_the_docs_list_all_that_are_taken():
    ours = {flag_name(name) for one in COMMANDS.values() for name in one.schema.model_fields}
    assert set(re.findall(r"--[a-z-]+", json.dumps(list(advice._ADVICE.values())))) <= ours
    page = (REPOSITORY / "docs/from-vllm.md").read_text()
    assert set(map(flag_name, OPTIONS)) <= set(re.findall(r"--[a-z-]+", page))


def test_serve_starts_one_worker_behind_the_key_in_vllms_variable(tiny):
    flags = "--port 0 --max-model-len 0.5k --served-model-name n --kv-cache-memory-bytes 8M"
    with Process("serve", tiny, *flags.split(), env={"VLLM_API_KEY": "key"}) as process:
        process.wait_for("Inference/Generate\n")
        with (server := Server(process)).http as http:
            assert httpx.get(f"{server.url}/v1/models").status_code == 401
            http.headers["Authorization"] = "Bearer key"
            [model] = http.get("/v1/models").json()["data"]
            assert (model["id"], model["max_model_len"]) == ("n", 500)
            assert [worker["role"] for worker in server.workers()] == ["decode"]
            assert server.complete("fox", max_tokens=3)["usage"]["completion_tokens"] == 3


def test_llm_takes_vllms_keywords():
    vllms = {"tensor_parallel_size": 2, "dtype": "half", "max_num_seqs": 3, "enable_lora": False}
    vllms |= {"speculative_config": {"method": "ngram"}, "data_parallel_size": 1, "tokenizer": None}
    ours = {"tp": 2, "dtype": "float16", "max_running": 3, "speculate": "ngram"}
    assert offline.read_settings("m", vllms) == offline.read_settings("m", ours)
    for keywords, error, message in [
        ({"max_num_seqs": 0}, StartupError, "^max_num_seqs cannot be 0"),
        ({"cpu_offload_gb": 4}, StartupError, "LLM has no cpu_offload_gb. .*--quantize"),
        ({"port": 80}, TypeError, "'port'"),
    ]:
        with pytest.raises(error, match=message):
            LLM("m", **keywords)


def load(tiny, **more):
    return LLM(model=tiny, max_model_len=256, kv_cache_memory_bytes=2**23, threads=1, **more)


@pytest.fixture(scope="module")
def llm(tiny):
    with load(tiny, trust_remote_code=True, enforce_eager=True) as llm:
        yield llm


def test_results_read_as_vllms_do(llm):
    prompts = ["the fox", TokensPrompt(prompt_token_ids=[5, 6]), {"prompt": "a dog"}]
    params = SamplingParams(temperature=0.8, top_p=0.95, seed=1, ignore_eos=True, n=2)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert [result.prompt for result in results] == ["the fox", None, "a dog"]
    ids = [llm.tokenize("the fox"), [5, 6], llm.tokenize("a dog")]
    assert [result.prompt_token_ids for result in results] == ids
    ours = llm.generate(
        ids, temperature=0.8, top_p=0.95, seed=1, ignore_eos=True, n=2, max_tokens=16
    )
    for result, expected in zip(results, ours, strict=True):
        assert [(o.text, o.token_ids, o.finish_reason, o.logprobs) for o in result.outputs] == [
            (choice.text, choice.token_ids, "length", None) for choice in expected.choices
        ]
    [chat] = llm.chat(messages=[{"role": "user", "content": "hi"}], sampling_params=params)
    assert chat.prompt == "<s>user: hi</s>assistant:"


def test_logprobs_have_ranks_and_texts(llm):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=0)
    [result] = pickle.loads(pickle.dumps(llm.generate([9, 8], params)))
    [output], [choice] = result.outputs, result.choices
    assert output.cumulative_logprob == sum(at.logprob for at in choice.logprobs)
    for token, ranked, at in zip(output.token_ids, output.logprobs, choice.logprobs, strict=True):
        assert {key: (one.logprob, one.rank) for key, one in ranked.items()} == {
            key: (logprob, 1 if key == token else 2) for key, logprob in at.top.items()
        }
        assert ranked[token].decoded_token == llm.detokenize([token])
    first, second = result.prompt_logprobs
    assert (first, second[8].logprob) == (None, choice.prompt_logprobs[1].logprob)


def test_each_prompt_can_have_its_own_parameters_and_a_failure_is_not_silent(llm):
    either = StructuredOutputsParams(choice=["fox", "dog"])
    each = [SamplingParams(structured_outputs=either), SamplingParams(top_p=7), SamplingParams()]
    chosen, failed, image = llm.generate(["a", "b", {"prompt": "c", "multi_modal_data": {}}], each)
    assert chosen.outputs[0].text in ("fox", "dog")
    assert image.error.field == "multi_modal_data"
    with pytest.raises(splitserve.InvalidRequestError, match="top_p"):
        _ = failed.outputs
    with pytest.raises(ValueError, match="1 prompts, and 3 sampling_params"):
        llm.generate("a", each)


def test_a_seed_for_the_llm_repeats_a_run_but_not_a_prompt(tiny):
    runs = []
    for _ in range(2):
        with load(tiny, seed=0) as llm:
            runs.append([r.token_ids for r in llm.generate(["a", "a"], SamplingParams())])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
