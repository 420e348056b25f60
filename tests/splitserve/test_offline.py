"""`LLM` and `AsyncLLM`."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import psutil
import pytest

import splitserve
from splitserve import LLM, AsyncLLM, Client
from tests.support.checkpoints import copy_with
from tests.support.processes import eventually
from tests.support.services import blocks_held, soon

pytestmark = pytest.mark.anyio

SMALL = {"device": "cpu", "kv_cache_gb": 0.01, "threads": 1}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}
ENDLESS = GREEDY | {"max_tokens": 1000}
PROMPTS = [list(range(start, start + 5 + start % 40)) for start in range(3, 200, 9)]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, **SMALL, max_running=3, max_queue=0, tool_format="hermes") as llm:
        yield llm


def worker_of(llm):
    return llm._thread.engine.worker


def gate_steps(llm, after):
    """Holds the engine after that many steps. Returns the events `reached` and `released`."""
    runner, reached, released = worker_of(llm).engine.runner, threading.Event(), threading.Event()
    launch, steps = runner.launch, iter(range(after))

    def gated(*arguments):
        if next(steps, None) is None:
            reached.set()
            assert released.wait(60)
        return launch(*arguments)

    runner.launch = gated
    return reached, released


def test_more_prompts_than_the_queue_holds_get_the_servers_results_in_order(llm, stack, capsys):
    options = GREEDY | {"temperature": 1, "seed": 3, "n": 2, "logprobs": 1}
    results = llm.generate(iter(PROMPTS), **options)
    assert f"{len(PROMPTS)}/{len(PROMPTS)}" in capsys.readouterr().err
    with Client(stack.grpc) as client:
        assert [r.choices for r in results] == [
            client.generate(prompt, **options).choices for prompt in PROMPTS
        ]
    assert blocks_held(worker_of(llm)) == 0


def test_a_prompt_that_fails_loses_no_other(llm, capsys):
    prompts = ["fox", [-1], None, "dog " * 5000, "", "fox"]
    first, *failed, last = llm.generate(prompts, **GREEDY, progress=False)
    assert not capsys.readouterr().err
    assert (first.error, len(first.token_ids), first.token_ids) == (None, 8, last.token_ids)
    assert [(r.error.field, r.finish_reason, r.text) for r in failed] == [
        ("prompt", "error", "")
    ] * 4


def test_results_can_be_pickled_with_their_errors(llm):
    results = llm.generate(["fox", [-1]], **GREEDY, logprobs=1)
    done, failed = pickle.loads(pickle.dumps(results))
    assert done == results[0]
    assert (failed.error.field, str(failed.error)) == ("prompt", str(results[1].error))


def test_one_prompt_or_conversation_is_a_batch_of_one(llm):
    question = [{"role": "user", "content": "fox"}]
    [expected] = llm.generate(llm.tokenize(question), **GREEDY)
    results = [*llm.chat(question, **GREEDY), *llm.chat([question, "fox"], **GREEDY)]
    assert [result.token_ids for result in results] == [expected.token_ids] * 3
    assert llm.detokenize(llm.tokenize("fox")) == "<s>fox"
    assert llm.generate([]) == []


def test_a_stop_string_ends_one_choice_and_not_the_other(llm):
    options = {"seed": 5, "n": 2, "max_tokens": 60, "regex": "[a-z]{900}"}
    [whole] = llm.generate("fox", **options)
    stop = whole.text[5:10]
    assert stop not in whole.choices[1].text
    [cut] = llm.generate("fox", **options, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text[:5], "stop")
    assert cut.choices[1] == whole.choices[1]


def test_a_named_tool_is_called(llm):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    light = {"name": "light", "parameters": schema | {"additionalProperties": False}}
    tools = [{"name": "other"}, {"type": "function", "function": light}]
    [result] = llm.chat("fox", tools=tools, tool_choice="light", seed=1, max_tokens=300)
    [call] = result.choices[0].tool_calls
    assert (call.name, list(json.loads(call.arguments))) == ("light", ["on"])


async def test_it_works_where_an_event_loop_is_running(tiny):
    with LLM(tiny, **SMALL) as llm:
        assert len(llm.generate("fox", **GREEDY)[0].token_ids) == 8


def test_ctrl_c_cancels_the_batch_and_leaves_the_engine_usable(tiny, request):
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with LLM(tiny, **SMALL) as llm:
        reached, released = gate_steps(llm, after=3)
        main = threading.main_thread().ident
        threading.Thread(
            target=lambda: reached.wait(60) and signal.pthread_kill(main, signal.SIGINT)
        ).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS[:4], **ENDLESS | {"max_tokens": 900})
        released.set()
        assert len(llm.generate("fox", **GREEDY)[0].token_ids) == 8
        assert blocks_held(worker_of(llm)) == 0


def test_closing_frees_the_model_though_results_are_kept(tiny):
    with LLM(tiny, **SMALL) as llm:
        runner = weakref.ref(worker_of(llm).engine.runner)
        results = llm.generate(["fox", [-1], [5] * 2000], **GREEDY)
    assert runner() is None
    assert [bool(result.error) for result in results] == [False, True, True]
    llm.close()
    with pytest.raises(splitserve.UnavailableError, match="closed"):
        llm.generate("fox")


def test_an_engine_that_fails_keeps_the_finished_results(tiny):
    with LLM(tiny, **SMALL, max_running=1, max_queue=0) as llm:
        runner = worker_of(llm).engine.runner
        launches = [runner.launch] * 10
        runner.launch = lambda *arguments: launches.pop()(*arguments)
        done, *lost = llm.generate(["fox"] * 3, **GREEDY)
        assert done.finish_reason == "length"
        assert [type(result.error) for result in lost] == [splitserve.UnavailableError] * 2
        assert [len(result.token_ids) for result in lost] in ([n, 0] for n in range(3))
        with pytest.raises(splitserve.UnavailableError, match="IndexError"):
            llm.generate("fox")


async def test_what_cannot_start_says_why(tiny, tmp_path):
    for model, settings, message in [
        (tmp_path, {}, "no config.json"),
        (tiny, {"tp": 0}, "tp cannot be 0"),
        (tiny, {"dp": 2}, "splitserve up"),
        (tiny, {"max_model_len": 5000}, "1024 or less"),
    ]:
        with pytest.raises(splitserve.StartupError, match=message):
            LLM(model, **SMALL | settings)
    with pytest.raises(TypeError, match="'host'"):
        LLM(tiny, host="localhost")
    with pytest.raises(splitserve.StartupError, match=r"no config\.json"):
        await AsyncLLM(tmp_path).__aenter__()
    with pytest.raises(splitserve.UnavailableError, match=r"no config\.json"):
        await AsyncLLM(tmp_path).generate("fox")


async def test_each_async_request_has_deltas_a_future_and_events(tiny, llm):
    expected = [result.choices for result in llm.generate(PROMPTS, **GREEDY)]
    engine = AsyncLLM(tiny, **SMALL, max_running=2, max_queue=1)
    streams = [engine.stream(prompt, **GREEDY) for prompt in PROMPTS]  # while it loads
    async with engine:
        assert "".join([delta.text async for delta in streams[-1]]) == expected[-1][0].text
        results = await asyncio.gather(*(stream.future for stream in streams))
    assert [result.choices for result in results] == expected
    kinds = ["submitted", "admitted", "first_token", "finished"]
    assert all([event.kind for event in result.events] == kinds for result in results)
    assert results[0].events[2].time < results[-1].events[1].time


async def test_cancelling_timing_out_and_closing_end_async_requests(tiny):
    async with AsyncLLM(tiny, **SMALL, max_running=1, max_queue=0) as engine:
        _, released = gate_steps(engine, after=3)
        await anext(running := engine.stream("fox", **ENDLESS))
        with pytest.raises(splitserve.DeadlineError):
            await engine.generate("dog", timeout=0.05)
        running.cancel()
        result = await running.future
        assert (result.finish_reason, 0 < len(result.token_ids) <= 3) == ("cancelled", True)
        released.set()
        assert (await engine.generate("dog", **GREEDY)).finish_reason == "length"
        await soon(lambda: blocks_held(worker_of(engine)) == 0)
        assert worker_of(engine).loop.stats().steps < 100
        _, released = gate_steps(engine, after=1)
        await anext(abandoned := engine.stream("fox", **ENDLESS))
    released.set()
    with pytest.raises(splitserve.UnavailableError, match="closed"):
        await abandoned.future


@pytest.mark.parametrize("layout", [{"pp": 2}, pytest.param({"tp": 2}, marks=pytest.mark.slow)])
def test_two_ranks_give_the_same_tokens_and_the_loss_of_one_is_an_error(tiny, llm, layout):
    with LLM(tiny, **SMALL, **layout) as sharded:
        results = [engine.generate(PROMPTS[:4], **GREEDY) for engine in (llm, sharded)]
        assert [r.token_ids for r in results[0]] == [r.token_ids for r in results[1]]
        os.kill(worker_of(sharded).rank.pids[1], signal.SIGKILL)
        eventually(lambda: sharded._thread.engine is None)
        with pytest.raises(splitserve.UnavailableError, match="rank 1"):
            sharded.generate("fox")


@pytest.mark.slow
@pytest.mark.parametrize("layers", [3, 4])
def test_a_script_with_ranks_ends_without_close_even_if_one_cannot_load(tiny, tmp_path, layers):
    model = copy_with(tiny, tmp_path / "model", num_hidden_layers=layers)
    script = f"""
import splitserve
llm = splitserve.LLM({str(model)!r}, pp=2, **{SMALL})
llm.generate("fox", max_tokens=2, progress=False)
print(llm._thread.engine.worker.rank.pids[1])
"""
    run = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=180)
    if layers == 3:
        assert (run.returncode, run.stderr) == (0, b"")
        assert not psutil.pid_exists(int(run.stdout))
    else:
        assert run.returncode == 1
        assert b"StartupError" in run.stderr
        assert b"model.layers.3" in run.stderr


async def test_suspending_gives_the_memory_back_and_keeps_the_requests(tiny):
    async with AsyncLLM(tiny, **SMALL) as llm:
        expected = await llm.generate("fox", **ENDLESS)
        stream = llm.stream("fox", **ENDLESS)
        await anext(aiter(stream))
        await llm.suspend()
        engine = worker_of(llm).engine
        assert (len(engine.scheduler.waiting), bool(engine.storage.memory.any())) == (1, False)
        with pytest.raises(splitserve.UnavailableError, match="resume"):
            await llm.generate("dog")
        await llm.resume()
        assert (await stream.future).token_ids == expected.token_ids


def test_a_batch_gives_the_same_after_a_suspension(llm):
    before = llm.generate(PROMPTS[:3], **GREEDY)
    llm.suspend()
    assert isinstance(llm.generate("fox")[0].error, splitserve.UnavailableError)
    llm.resume()
    after = llm.generate(PROMPTS[:3], **GREEDY)
    assert [r.token_ids for r in after] == [r.token_ids for r in before]
