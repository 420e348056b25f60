"""Tool loops through each API and through other people's clients, on 2 + 2 real workers.

The model is tiny, so `scripted_worker` makes it write each turn.
"""

import contextlib
import json
import re
import sys

import pytest

from tests.support.checkpoints import copy_with
from tests.support.named_events import events_of
from tests.support.processes import FREE_PORTS, Process, Server, assert_handed_off
from tests.support.scripted import family_model
from tests.support.streams import all_ready

# Both are of litellm's own types.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*`ReadOnly` qualifier", "ignore:Pydantic serializer warnings"
)

KEY, MODEL, BLOCK = "sesame", "tiny", 16
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d, "b": %d}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "add", "input_schema": SCHEMA}]
QUESTION = {"role": "user", "content": "Add them up."}
DIGIT_OF_ARGUMENT = re.compile(r'"(arguments|delta|partial_json)": "(\\.|[^"\\])*\d')


class Fleet:
    def __init__(self, tiny, folder, processes):
        long = copy_with(tiny, folder / "long", max_position_embeddings=2**16)
        self.tokenizer = family_model(long, model := folder / "model", "hermes").tokenizer
        self.brake, self._replies = folder / "brake", folder / "replies"
        env = {"CRAWL": str(self.brake), "REPLIES": str(self._replies), "SCRIPTED": str(model)}
        scripted = {"command": (sys.executable, "-m", "tests.support.scripted_worker"), "env": env}
        flags = model, "--grpc-port=0", "--kv-cache-gb=0.05", "--threads=1"
        self._start_decode = lambda *more: processes.enter_context(
            Process("decode", *flags, *more, **scripted)
        )
        prefill = [processes.enter_context(Process("prefill", *flags)) for _ in range(2)]
        decode = [self._start_decode() for _ in range(2)]
        self._decode = {worker.worker_address(): worker for worker in decode}
        router = Process(
            "router", model, *FREE_PORTS, "--served-model-name", MODEL, "--api-key", KEY,
            "--prefill-workers", ",".join(worker.worker_address() for worker in prefill),
            "--decode-workers", ",".join(self._decode), "--disagg=always",
        )  # fmt: skip
        self.server = Server(processes.enter_context(router))
        self.http, self.url = processes.enter_context(self.server.http), self.server.url
        self.http.headers["Authorization"] = f"Bearer {KEY}"

    def will_reply(self, *replies):
        all_ready(self.server)
        self.brake.unlink(missing_ok=True)
        self._replies.write_text(json.dumps(replies))

    @property
    def last_prompt(self):
        return self._replies.with_name("prompt").read_text()

    def replace_busy_decode_worker(self):
        [running] = (r for r in self.http.get("/v1/activity").json()["requests"] if is_running(r))
        [address] = (
            w["address"] for w in self.server.workers() if w["id"] == running["decode_worker"]
        )
        self._decode[address].popen.kill()
        self._decode[address].popen.wait()
        self._decode[address] = self._start_decode(f"--grpc-port={address.rpartition(':')[2]}")


def is_running(request):
    return request["outcome"] == "running"


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    with contextlib.ExitStack() as processes:
        yield Fleet(tiny, tmp_path_factory.mktemp("agents"), processes)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def with_openai_agents(url):
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(
        Agent("adder", model=MODEL, tools=[function_tool(add)]), "Add them up."
    )
    events = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


async def with_pydantic_ai(url):
    from pydantic_ai import Agent

    async with Agent(f"openai:{MODEL}", tools=[add]).run_stream("Add them up.") as run:
        return "".join([piece async for piece in run.stream_text(delta=True)])


async def with_anthropic(url):
    from anthropic import AsyncAnthropic, beta_async_tool

    @beta_async_tool(name="add")
    async def add_as_text(a: int, b: int) -> str:
        return str(add(a, b))

    async with AsyncAnthropic(base_url=url, api_key=KEY) as client:
        turns = client.beta.messages.tool_runner(
            model=MODEL, messages=[QUESTION], tools=[add_as_text], max_tokens=500, stream=True
        )
        return "".join([piece async for turn in turns async for piece in turn.text_stream])


async def with_litellm(url):
    import litellm

    messages, settings = [QUESTION], {"base_url": f"{url}/v1", "api_key": KEY, "stream": True}
    while True:
        stream = litellm.completion(f"openai/{MODEL}", messages, tools=CHAT_TOOLS, **settings)
        messages.append(reply := litellm.stream_chunk_builder(list(stream)).choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = str(add(**json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def with_langchain(url, **options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    messages, adder = [QUESTION], tool(add)
    model = ChatOpenAI(base_url=f"{url}/v1", api_key=KEY, model=MODEL, **options)
    while True:
        first, *rest = model.bind_tools([adder]).stream(messages)
        messages.append(reply := sum(rest, first))
        if not reply.tool_calls:
            return reply.text
        messages += map(adder.invoke, reply.tool_calls)


async def with_langchain_responses(url):
    return await with_langchain(url, use_responses_api=True)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("client", "thought"),
    [
        (with_openai_agents, "<think>Hm.</think>"),
        (with_pydantic_ai, "<think>\nHm.\n</think>"),  # as it writes thinking back into the text
        (with_anthropic, ""),  # which does not ask for thinking
        (with_litellm, "<think>Hm.</think>"),
        (with_langchain, ""),  # which drops it
        (with_langchain_responses, "<think>Hm.</think>"),
    ],
)
async def test_a_client_runs_a_streamed_tool_loop(fleet, monkeypatch, client, thought):
    variables = {
        "OPENAI_BASE_URL": f"{fleet.url}/v1",
        "OPENAI_API_KEY": KEY,
        # Or they would send traces to their makers, and download a list of prices.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING_V2": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    first, second, third = CALL % (1, 2), CALL % (3, 4), CALL % (3, 7)
    thinking = thought.replace("\n", "")
    fleet.will_reply(f"{thinking}{first}\n{second}", third, "It is 10.")
    assert await client(fleet.url) == "It is 10."
    assert fleet.last_prompt.endswith(
        f"user: Add them up.</s>assistant: {thought}{first}{second}</s>tool: 3</s>tool: 7</s>"
        f"assistant: {third}</s>tool: 10</s>assistant:"
    )


class Chat:
    """Each of these holds a conversation. `take` reads a stream, and answers its call."""

    route = "/v1/chat/completions"

    def __init__(self):
        self.body = {"messages": [QUESTION], "tools": CHAT_TOOLS}

    def events(self, lines):
        return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))

    def take(self, events, result):
        deltas = [event["choices"][0]["delta"] for event in events]
        parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
        arguments = "".join(part["function"]["arguments"] for part in parts)
        call = {"id": parts[0]["id"], "function": {"name": "add", "arguments": arguments}}
        texts = {k: "".join(delta.get(k, "") for delta in deltas) for k in ("content", "reasoning")}
        self.body["messages"] += [
            {"role": "assistant", "tool_calls": [call], **texts},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        return events[-1]


class Responses:
    route, events = "/v1/responses", staticmethod(events_of)

    def __init__(self):
        tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
        self.body = {"input": [QUESTION], "tools": tools}

    def take(self, events, result):
        response = events[-1]["response"]
        call_id = response["output"][-1]["call_id"]
        answer = {"type": "function_call_output", "call_id": call_id, "output": result}
        self.body |= {"previous_response_id": response["id"], "input": [answer]}
        return response


class Messages:
    route, events = "/v1/messages", staticmethod(events_of)

    def __init__(self):
        thinking = {"type": "adaptive", "display": "omitted"}
        self.body = {"messages": [QUESTION], "tools": ANTHROPIC_TOOLS, "thinking": thinking}

    def take(self, events, result):
        start, *middle, ending, _ = events
        cached = start["message"]["usage"]["cache_read_input_tokens"]
        assert cached == ending["usage"]["cache_read_input_tokens"]
        blocks = [event["content_block"] for event in middle if "content_block" in event]
        for event in middle:
            for key, text in event.get("delta", {}).items():
                if key != "type":
                    blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + text
        blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
        answer = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
        self.body["messages"] += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [answer]},
        ]
        return ending


@contextlib.contextmanager
def turn(fleet, api, **fields):
    with fleet.http.stream("POST", api.route, json=api.body | {"stream": True, **fields}) as reply:
        assert reply.status_code == 200, reply.read()
        yield api.events(reply.iter_lines())


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
@pytest.mark.parametrize("turns", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_each_turn_of_a_loop_computes_only_what_is_new(fleet, kind, turns):
    fleet.will_reply(*(f"<think>In the turn {n}.</think>So." + CALL % (n, n) for n in range(20)))
    api, new_tokens = kind(), None
    for number in range(turns):
        result = f"The sum is {2 * number}."
        with turn(fleet, api, cache_salt=f"{kind.__name__} {turns}") as events:
            reply = api.take(list(events), result)
        if new_tokens is None:
            assert_handed_off(reply)
        else:
            assert reply["splitserve"]["computed_prompt_tokens"] <= new_tokens + BLOCK, number
        new_tokens = len(fleet.tokenizer.encode(f"tool: {result}</s>assistant:", False))
    assert fleet.last_prompt.count("<think>In the turn") == turns - 1


def comparable(events):
    """Without ids, times and the route, and with neighbouring pieces of a text joined.

    How many tokens share an event depends on how busy the router is.
    """
    pieces = "delta", "text", "thinking", "partial_json", "arguments", "content", "reasoning"
    varying = re.compile(r"id|.*_id|created|.*_at|sequence_number|resume_point|splitserve")
    rows = []

    def add_rows(value, path):
        if isinstance(value, dict | list):
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                if not varying.fullmatch(str(key)):
                    yield from add_rows(member, (*path, key))
        else:
            yield path, value

    for event in events:
        row = dict(add_rows(event, ()))
        texts = {p: v for p, v in row.items() if isinstance(v, str) and p[-1] in pieces}
        shape = row | dict.fromkeys(texts)
        if rows and rows[-1][0] == shape:
            rows[-1] = shape, {path: rows[-1][1][path] + texts[path] for path in texts}
        else:
            rows.append((shape, texts))
    return rows


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_killing_the_decode_worker_inside_a_call_changes_no_event(fleet, kind):
    fleet.will_reply(CALL % (10**30 + 123, 10**30 + 456))
    fleet.brake.touch()
    with turn(fleet, kind(), cache_salt=f"disturbed {kind.__name__}") as events:
        disturbed = []
        while not DIGIT_OF_ARGUMENT.search(json.dumps(disturbed[-1:])):
            disturbed.append(next(events))
        fleet.replace_busy_decode_worker()
        fleet.brake.unlink()
        disturbed += events
    with turn(fleet, kind(), cache_salt=f"calm {kind.__name__}") as events:
        assert comparable(disturbed) == comparable(events)
    assert kind().take(disturbed, "")["splitserve"]["failovers"] == 1
    assert len(set(re.findall(r'"(?:item_|call_)?id": "([^"]+)"', json.dumps(disturbed)))) <= 3
