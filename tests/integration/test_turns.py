"""A chat's turn reuses the turn before, on two prefill and two decode workers."""

import itertools
import re

import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.processes import up
from tests.support.tool_formats import REWRITING_TEMPLATE

BLOCK = 16
SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "get", "parameters": SCHEMA}}]
CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
ANSWER = {"tool_choice": "none", "max_tokens": 60}


@pytest.fixture(
    scope="module",
    params=["llama", "nemotron_h", pytest.param("gemma3_text", marks=pytest.mark.slow)],
)
def server(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp(request.param)
    save_tiny_checkpoint(folder, request.param, max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(REWRITING_TEMPLATE)
    with up(folder, "--prefill=2", "--decode=2", "--kv-cache-gb=0.05") as server:
        yield server


def post(server, route, messages, **options):
    response = server.http.post(route, json={"messages": messages, "tools": TOOLS} | options)
    assert response.status_code == 200, response.text
    return response.json()


def chat(server, messages, **options):
    options |= {"seed": len(messages), "thinking_token_budget": 30, "return_token_ids": True}
    return post(server, "/v1/chat/completions", messages, **options)


@pytest.mark.parametrize("turns", [6, pytest.param(20, marks=pytest.mark.slow)])
def test_each_turn_computes_at_most_its_new_tokens_and_one_block(server, turns):
    """Random tokens are not those of their text, and every fifth turn rewrites the history."""
    messages = [{"role": "user", "content": f"{turns} turns."}]
    for turn in range(turns):
        options = ANSWER if turn % 5 == 3 else CALL
        reply = chat(server, messages, **options)
        usage, message = reply["usage"], reply["choices"][0]["message"]
        known = [*messages[:-1], messages[-1] | {"content": ""}]
        old = post(server, "/tokenize", known, continue_final_message=True)["count"]
        assert not turn or usage["prompt_tokens_details"]["cached_tokens"] >= old - BLOCK, turn
        asked = list(messages)
        role = "tool" if message.get("tool_calls") else "user"
        messages += [message, {"role": role, "content": f"The fox, {turn} times."}]
    alone = chat(server, asked, cache_salt=f"alone {turns}", **options)
    assert alone["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert alone["choices"][0]["token_ids"] == reply["choices"][0]["token_ids"]
    assert re.search(r"next_turn_tokens_total\S* [1-9]", server.http.get("/metrics").text)
    server.wait_until_nothing_is_held()


def test_reuse_reaches_the_first_change_even_if_nothing_was_computed_ahead(server):
    """The prompt's last block boundary lies in the opening of the thinking, which is dropped."""
    opening = server.http.post(
        "/tokenize", json={"prompt": "<think> ", "add_special_tokens": False}
    )
    for length in itertools.count():
        messages = [{"role": "user", "content": "?" * length}]
        count = post(server, "/tokenize", messages)["count"]
        if count % BLOCK == 2:
            break
    first = chat(server, messages, cache_salt="first", **ANSWER)["choices"][0]["message"]
    second = chat(server, [*messages, first, *messages], cache_salt="first", **ANSWER)
    shared = (count - opening.json()["count"]) // BLOCK * BLOCK
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == shared
