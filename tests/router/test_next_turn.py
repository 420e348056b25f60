"""What the router has computed ahead of a chat's next turn."""

import asyncio
import threading

import pytest

from splitserve.common.base.errors import OverloadedError
from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.request import Request
from splitserve.router.pipeline import next_turn
from splitserve.router.pipeline.parse_queues import off_the_loop
from splitserve.router.pipeline.router import Router
from tests.support.scripted import ScriptedBackend
from tests.support.tool_formats import REWRITING_TEMPLATE, model_with

pytestmark = pytest.mark.anyio

USER, RESULT = {"role": "user", "content": "Go."}, {"role": "tool", "content": "Gone."}
BEFORE = [USER, {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}, USER]
CALL = 'So.</think><tool_call> {"name": "f", "arguments": {"a": 1}}</tool_call>'
SQUEEZED = CALL.replace(": 1", ":1")


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return model_with(tiny, tmp_path_factory.mktemp("turns") / "m", REWRITING_TEMPLATE)


async def ask(router, messages, **options):
    request = Request(None, Conversation(messages, [Tool("f")]), **options)
    return [update async for update in router.generate(request)]


async def ahead(backend, messages, when="auto", **options):
    """The dispatches that follow the request's own."""
    others = asyncio.all_tasks()
    await ask(Router([backend], 8, next_turn_prefill=when), messages, **options)
    await asyncio.gather(*asyncio.all_tasks() - others)
    return backend.dispatches[1:]


@pytest.mark.parametrize(
    ("messages", "reply", "when", "expected"),
    [
        ([USER], SQUEEZED, "auto", f"<think> {CALL}</s><|turn|>tool:"),
        ([USER], CALL, "always", None),
        ([USER], SQUEEZED, "never", None),
        ([USER], "So.</think>Yes.", "auto", None),
        ([USER], "So.</think>Yes.", "always", "Yes.</s><|turn|>user:"),
        (BEFORE, "So.</think>Yes.", "auto", "Yes.</s><|turn|>user:"),
        (
            [USER, {"role": "assistant", "content": "No."}, USER],
            CALL,
            "auto",
            f"<think> {CALL.removeprefix('So.')}</s><|turn|>tool:",
        ),
    ],
    ids=["respelled", "as written", "never", "one turn", "always", "chat", "thinking not sent"],
)
async def test_it_is_the_next_prompt_up_to_its_new_text(model, messages, reply, when, expected):
    dispatches = await ahead(ScriptedBackend(model, reply), messages, when)
    turns = [model.tokenizer.decode(one.prompt).rpartition("assistant:")[2] for one in dispatches]
    assert turns == ([expected] if expected else [])


async def test_it_has_the_requests_salt_and_gives_way_to_everything(model):
    [dispatch] = await ahead(ScriptedBackend(model, SQUEEZED), [USER], cache_salt="mine")
    assert (dispatch.namespace.salt, dispatch.params.max_tokens) == ("mine", 1)
    assert (dispatch.priority, dispatch.only_if_idle) == (2**31 - 1, True)


async def test_its_failure_harms_nothing(model):
    backend = ScriptedBackend(model, SQUEEZED, tokens_per_message=1000)
    backend.failures[1] = OverloadedError("busy")
    assert len(await ahead(backend, [USER])) == 1
    assert backend.open == 0


async def test_it_leaves_the_routers_threads_to_requests(model):
    release = threading.Event()
    busy = [asyncio.create_task(off_the_loop(0, release.wait)) for _ in range(2)]
    try:
        assert await ahead(ScriptedBackend(model, SQUEEZED), [USER]) == []
    finally:
        release.set()
        await asyncio.gather(*busy)
    assert await ahead(ScriptedBackend(model, SQUEEZED), [USER])


async def test_only_the_turn_that_it_is_for_waits_for_it_and_not_for_long(model, monkeypatch):
    router = Router([ScriptedBackend(model, SQUEEZED)], 8, next_turn_prefill="auto")
    begun = []

    async def endless(turn):
        begun.append(asyncio.current_task())
        await asyncio.Event().wait()

    monkeypatch.setattr(next_turn._Turn, "prefill_next", endless)
    monkeypatch.setattr(next_turn, "WAIT_SECONDS", 600)
    await ask(router, [USER])
    following = [USER, {"role": "assistant", "content": "Any."}, RESULT]
    waiting = asyncio.create_task(ask(router, following))
    await ask(router, following, cache_salt="other")
    await ask(router, BEFORE[1:])
    assert not waiting.done()
    monkeypatch.setattr(next_turn, "WAIT_SECONDS", 0.01)
    await ask(router, following)
    await waiting
    assert [task.cancelled() for task in begun] == [True, False, False, False]
    for task in begun:
        task.cancel()


async def test_only_so_many_are_under_way(model, monkeypatch):
    monkeypatch.setattr(next_turn, "MOST_AT_ONCE", 2)
    monkeypatch.setattr(next_turn._Turn, "prefill_next", lambda _: asyncio.Event().wait())
    router = Router([ScriptedBackend(model, SQUEEZED)], 8, next_turn_prefill="auto")
    others = asyncio.all_tasks()
    for salt in "abc":
        await ask(router, [USER], cache_salt=salt)
    assert [task.cancel() for task in asyncio.all_tasks() - others] == [True, True]
