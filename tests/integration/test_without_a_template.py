"""A checkpoint that ships no chat template, as DeepSeek's newer ones do."""

import json
import shutil

import pytest

from splitserve import LLM, Client, InvalidRequestError
from tests.support.checkpoints import CHAT_TEMPLATE, save_tiny_checkpoint
from tests.support.processes import run_command, up
from tests.support.tool_formats import FORMAT_TEMPLATES, model_with

ADVICE = "has no chat template. Give --chat-template a Jinja file"
MESSAGES = [{"role": "user", "content": "the fox"}]
FUNCTION = {"name": "go", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "go", "input_schema": FUNCTION["parameters"]}]
# Each route's body, and its spelling of a tool.
ROUTES = {
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 2}, TOOLS),
    "/v1/responses": (
        {"input": "the fox", "max_output_tokens": 16},
        [{"type": "function"} | FUNCTION],
    ),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 2}, ANTHROPIC_TOOLS),
    "/v1/messages/count_tokens": ({"messages": MESSAGES}, ANTHROPIC_TOOLS),
    "/tokenize": ({"messages": MESSAGES}, TOOLS),
}
SMALL = {"kv_cache_gb": 0.01, "threads": 1, "device": "cpu"}
FLAGS = "--prefill", "0", "--kv-cache-gb", "0.01", "--threads", "1", "--transport", "grpc"


@pytest.fixture(scope="module")
def bare(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("bare") / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(CHAT_TEMPLATE)
    return path


def test_every_api_says_what_is_missing(bare):
    with up(bare, *FLAGS) as server:
        for route, (body, tools) in ROUTES.items():
            streamed = [{"stream": True}] * ("token" not in route)
            for more in {}, {"tools": tools}, *streamed:
                reply = server.http.post(route, json=body | more)
                assert (reply.status_code, ADVICE in reply.text) == (400, True), (route, reply.text)
        with Client(server.grpc) as client, pytest.raises(InvalidRequestError, match=ADVICE):
            client.chat(MESSAGES, tools=TOOLS)
        result = run_command("chat", "--url", server.url, typed="Hi\n")
        assert (result.returncode, ADVICE in result.stderr) == (1, True)
        completion = server.http.post("/v1/completions", json={"prompt": "the", "max_tokens": 2})
        assert completion.status_code == 200


def test_every_api_chats_with_the_flag(bare, template):
    with up(bare, *FLAGS, "--chat-template", template) as server:
        for route, (body, _) in ROUTES.items():
            assert server.http.post(route, json=body).status_code == 200, route
        with Client(server.grpc) as client:
            assert client.chat(MESSAGES, max_tokens=2).text
        result = run_command("chat", "--url", server.url, "--max-tokens", "2", typed="Hi\n")
        assert (result.returncode, result.stderr) == (0, "")


def test_an_llm_names_its_own_argument(tiny, bare, template):
    with LLM(bare, **SMALL) as llm:
        [refused] = llm.chat(MESSAGES, progress=False)
    assert isinstance(refused.error, InvalidRequestError)
    assert "chat_template=" in str(refused.error)
    with LLM(bare, chat_template=template, **SMALL) as llm, LLM(tiny, **SMALL) as own:
        assert llm.tokenize(MESSAGES) == own.tokenize(MESSAGES)
        assert llm.chat(MESSAGES, max_tokens=2, progress=False)[0].error is None


@pytest.mark.parametrize("name", [name for name in FORMAT_TEMPLATES if "deepseek" in name])
def test_deepseeks_templates_bring_their_tool_calls_with_them(tmp_path, name):
    sizes = {"vocab_size": 400, "max_position_embeddings": 8192}
    source = save_tiny_checkpoint(tmp_path / "source", "deepseek_v3", **sizes)
    model_with(source, folder := tmp_path / "model", FORMAT_TEMPLATES[name])
    template = (folder / "chat_template.jinja").rename(tmp_path / "chat.jinja")
    schema = {"properties": {"to": {"enum": ["Rome"]}}, "required": ["to"]}
    schema |= {"type": "object", "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "go", "parameters": schema, "strict": True}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    with LLM(folder, chat_template=template, **SMALL) as llm:
        [reply] = llm.chat(MESSAGES, tools=tools, max_tokens=400, seed=0, progress=False, **options)
    [call] = reply.choices[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("go", {"to": "Rome"})
