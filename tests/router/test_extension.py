"""A new API and a new tool format need nothing but their own class."""

import json
from dataclasses import replace
from functools import partial

import pytest
from jsonschema import Draft202012Validator
from msgspec import Struct
from starlette.exceptions import HTTPException

from splitserve.common.base.errors import UnavailableError
from splitserve.common.sampling.grammar import Grammar, Vocabulary
from splitserve.common.sampling.params import Limits
from splitserve.router import service
from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.request import Request
from splitserve.router.core.tenants import OPERATOR
from splitserve.router.grammar.compiler import compile_grammar
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import StreamableBody
from splitserve.router.http.errors import error_message
from splitserve.router.http.generation import ReplyRenderer
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.pipeline.router import Router
from splitserve.router.text.tool_formats import TOOL_FORMATS, find_tool_format
from splitserve.router.text.tool_formats.base import ToolFormat
from tests.support.asgi import client_of
from tests.support.scripted import ScriptedBackend, family_model, only_choice, parts_of

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "hello"}]
PARAMETERS = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
TOOLS = [{"function": {"name": "get", "parameters": PARAMETERS}}]
REPLY = '<think>Hm.</think>\n\nSo.<tool_call>{"name": "get", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hermes") / "m"


@pytest.fixture(scope="module")
def model(tiny, folder):
    return family_model(tiny, folder, "hermes")


class AskBody(StreamableBody):
    question: str = "hello"

    def request(self):
        messages = [{"role": "user", "content": self.question}]
        return Request(None, Conversation(messages, [Tool("get")]))


class Answer(Struct):
    events: list[str]


class Oops(Struct):
    oops: str


class EventNames(ReplyRenderer):
    def __init__(self, body, request, model):
        self.answer = Answer([])

    def stream(self, update):
        return "".join(f"{type(event).__name__} " for event in update.events).encode()

    def end_stream(self, error):
        return error.oops.encode() if error else b"end"

    def collect(self, update):
        self.answer.events += [type(event).__name__ for event in update.events]

    def whole(self, last):
        return self.answer


class AskApi(HttpApi):
    error_type = Oops

    def operations(self):
        ask = partial(self.generate, AskBody, EventNames)
        return [Operation("POST", "/ask", ask, "Asks.", body=AskBody)]

    def authorize(self, request):
        if request.headers.get("x-key") != self.settings.api_key:
            raise HTTPException(401, "no key")
        return OPERATOR

    def error_body(self, error):
        return Oops(error_message(error))


async def test_an_api_has_its_own_routes_key_errors_and_rendering(model, monkeypatch):
    monkeypatch.setattr(service, "HTTP_APIS", [*service.HTTP_APIS, AskApi])
    backend, key = ScriptedBackend(model, REPLY, tokens_per_message=1000), {"x-key": "k"}
    async with client_of(Router([backend], 8), api_key="k") as client:
        ask = partial(client.post, "/ask", json={"stream": True})
        events = "Thinking Text CallStart CallArguments CallEnd Finish end"
        assert (await ask(headers=key)).text == events
        whole = await ask(headers=key, json={"question": "why?"})
        assert whole.json() == {"events": events.split()[:-1]}
        assert (await ask(headers={"Authorization": "Bearer k"})).json() == {"oops": "no key"}
        assert (await client.get("/v1/models", headers=key)).json()["error"]["code"]
        assert "takes POST" in (await client.get("/ask", headers=key)).json()["oops"]
        assert "stream" in (await ask(headers=key, json={"stream": 1})).json()["oops"]
        backend.failures[backend.sent] = UnavailableError("lost")
        lost = await ask(headers=key)
        assert (lost.status_code, lost.json()) == (503, {"oops": "lost"})
        described = (await client.get("/openapi.json")).json()["paths"]["/ask"]["post"]
        assert "Oops" in json.dumps(described["responses"]["default"])


@pytest.mark.parametrize("stream", [False, True])
async def test_the_openapi_document_describes_what_is_answered(model, stream):
    asked = {
        "/v1/completions": {"prompt": "a", "echo": True, "logprobs": 1},
        "/v1/chat/completions": {"messages": HELLO, "tools": TOOLS, "logprobs": True},
    }
    async with client_of(Router([ScriptedBackend(model, REPLY)], 8)) as client:
        document = (await client.get("/openapi.json")).json()
        for path, body in asked.items():
            described = document["paths"][path]["post"]["responses"]["200"]["content"]
            validator = Draft202012Validator(document | described["application/json"]["schema"])
            extras = {"prompt_logprobs": 1, "return_token_ids": True, "stream": stream}
            text = (await client.post(path, json=body | extras)).text
            for answer in text.split("data: ")[1:-1] if stream else [text]:
                validator.validate(json.loads(answer))
            assert not validator.is_valid(json.loads(answer) | {"choices": [{"index": "0"}]})


class Assignments(ToolFormat):
    """@get n=1 s=2; has no JSON, and only the tool's schema tells a number from a string."""

    signature, opener, markers = r"@probe_call\b", "@", ("@",)

    def write(self, calls):
        def assignments(arguments):
            return "".join(f" {key}={value}" for key, value in json.loads(arguments).items())

        return "".join(f"@{name}{assignments(arguments)};" for name, arguments in calls)

    def read_after_opener(self, cursor, sink):
        if (name := (yield from cursor.word())) not in sink.tools:
            return False
        properties, arguments = sink.tools[name].parameters["properties"], {}
        while (key := (yield from cursor.word())) and (yield from cursor.accept("=")):
            value = yield from cursor.word()
            arguments[key] = int(value) if properties[key]["type"] == "integer" else value
        if is_call := (yield from cursor.accept(";")):
            cursor.commit()
            sink.start_call(name)
            sink.add_arguments(json.dumps(arguments))
            sink.end_call(True)
        return is_call

    def call_grammar(self, lark, name, schema):
        return f'"{name} n=" {lark.arguments(schema["properties"]["n"], name)} ";"'

    def grammar_after_opener(self, lark, several):
        return "call"


async def test_a_tool_format_need_not_be_json(model, folder, monkeypatch):
    monkeypatch.setitem(TOOL_FORMATS, "assignments", Assignments())
    sample = TOOL_FORMATS["assignments"].write([("probe_call", '{"n": 1}')])
    model = replace(model, tool_format=find_tool_format("auto", sample))
    choice = await only_choice(model, "@ten. @get n=1 s=2;", messages=HELLO, tools=TOOLS)
    assert parts_of(choice) == ("", "@ten.", [("get", '{"n": 1, "s": "2"}')])

    chat = Conversation(HELLO, [Tool("get", parameters=PARAMETERS)], "required")
    prepared = prepare(Request(None, chat), model, Limits(400, 4000, 4000))
    definition = compile_grammar(**json.loads(prepared.grammar.source))
    grammar = Grammar(Vocabulary(folder, model.tokenizer.size), definition, (2,), "")
    tries = [model.tokenizer.encode(text, False) for text in ("@get n=1;", "@get n=a;")]
    assert [grammar.matcher().consume_tokens(tokens) for tokens in tries] == [True, False]
