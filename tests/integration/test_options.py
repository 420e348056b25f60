"""Every option through the official `openai` package: streamed and not, handed off and not."""

import json
import re
from collections import defaultdict

import grpc
import jsonschema
import openai
import pytest
import transformers

from splitserve.protos.v1 import inference_pb2 as pb
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.oracle import Oracle
from tests.support.processes import TINY_STACK_FLAGS, assert_handed_off, up

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "the quick brown fox jumps over the lazy dog"
MESSAGES = [{"role": "user", "content": PROMPT}]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in ("a", "b")]
EOS = 2
OPENAI_FIELDS = {
    "prompt", "messages", "max_tokens", "n", "stop", "seed", "temperature", "top_p", "logit_bias",
    "presence_penalty", "frequency_penalty", "logprobs", "echo", "stream", "stream_options",
}  # fmt: skip
OPENAI_CHAT_FIELDS = {
    "max_completion_tokens", "top_logprobs", "response_format", "tools", "tool_choice",
    "parallel_tool_calls",
}  # fmt: skip


@pytest.fixture(scope="module")
def aggregated(tiny):
    with up(tiny, "--prefill", "0", "--served-model-name", "tiny", *TINY_STACK_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def ask(stack, aggregated):
    clients = {
        server: openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        for server in (stack, aggregated)
    }

    def ask(server, **options):
        options = {"seed": 3, "max_tokens": 24, "return_token_ids": True} | options
        api, known = clients[server].completions, OPENAI_FIELDS
        if "messages" in options:
            api, known = clients[server].chat.completions, known | OPENAI_CHAT_FIELDS
        extra = {name: options.pop(name) for name in options.keys() - known}
        reply = api.create(model="tiny", **options, extra_body=extra)
        return join([part.to_dict() for part in (reply if options.get("stream") else [reply])])

    with clients[stack], clients[aggregated]:
        yield ask


def join(parts):
    """A whole reply, or a stream's chunks, as one plain dict for each choice."""
    choices = defaultdict(lambda: defaultdict(list, text="", calls={}))
    for given in (choice for part in parts for choice in part["choices"]):
        choice, message = choices[given["index"]], given.get("message") or given.get("delta") or {}
        assert not choice["finish_reason"]
        choice["finish_reason"] = given["finish_reason"]
        choice["text"] += given.get("text") or message.get("content") or ""
        choice["token_ids"] += given["token_ids"]
        for name, values in (given["logprobs"] or {}).items():
            choice[name] += values
        for number, call in enumerate(message.get("tool_calls", ())):
            entry = choice["calls"].setdefault(call.get("index", number), ["", ""])
            entry[0] += call["function"].get("name", "")
            entry[1] += call["function"]["arguments"]
    for part in parts:
        for given in part["choices"]:
            scores = given.get("prompt_logprobs") or part.get("prompt_logprobs") or []
            choices[given["index"]]["prompt_logprobs"] += scores
    return parts[-1] | {"choices": [dict(choices[index]) for index in range(len(choices))]}


def text_matches(pattern):
    return lambda choice, _: re.fullmatch(pattern, choice["text"], re.DOTALL)


def differs(choice, plain):
    return choice["token_ids"] != plain["token_ids"]


def has_tokens(count):
    return lambda choice, _: len(choice["token_ids"]) == count


def is_valid(choice, _):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(choice["text"]))


def calls(*names):
    def check(choice, _):
        [(name, arguments)] = choice["calls"].values()
        jsonschema.validate(json.loads(arguments), SCHEMA)
        return name in names and (choice["text"], choice["finish_reason"]) == ("", "tool_calls")

    return check


# An option, and what it must do to the last choice. The second argument is that without it.
EITHER = {
    "max_tokens": ({"max_tokens": 5}, has_tokens(5)),
    "max_completion_tokens": ({"max_completion_tokens": 4}, has_tokens(4)),
    "n": ({"n": 3}, differs),
    "seed": ({"seed": 4}, differs),
    "temperature": ({"temperature": 0.3}, differs),
    "top_k": ({"top_k": 3}, differs),
    "top_p": ({"top_p": 0.2}, differs),
    "min_p": ({"min_p": 0.5}, differs),
    "repetition_penalty": ({"repetition_penalty": 0.2}, differs),
    "presence_penalty": ({"presence_penalty": -2}, differs),
    "frequency_penalty": ({"frequency_penalty": -2}, differs),
    "logit_bias": ({"logit_bias": {"67": 100}}, text_matches("a{24}")),
    "allowed_token_ids": ({"allowed_token_ids": [67, 68]}, text_matches("[ab]{24}")),
    "bad_words": (
        {"allowed_token_ids": [67, 68], "bad_words": ["aa"]},
        text_matches("(?!.*aa)(?=.*a)[ab]{24}"),
    ),
    "stop": ({"logit_bias": {"67": 100}, "stop": "aa", "n": 2}, has_tokens(2)),
    "include_stop_str_in_output": (
        {"logit_bias": {"67": 100}, "stop": ["aa"], "include_stop_str_in_output": True},
        text_matches("aa"),
    ),
    "stop_token_ids": ({"logit_bias": {"67": 100}, "stop_token_ids": [67]}, has_tokens(1)),
    "min_tokens": ({"logit_bias": {EOS: 100}, "min_tokens": 6}, has_tokens(7)),
    "ignore_eos": ({"logit_bias": {EOS: 100}, "ignore_eos": True}, has_tokens(24)),
    "skip_special_tokens": (
        {"logit_bias": {1: 100}, "skip_special_tokens": False},
        text_matches("(<s>){24}"),
    ),
    "prompt_logprobs": ({"prompt_logprobs": 2}, lambda c, _: len(c["prompt_logprobs"][1]) >= 2),
    "json_schema": (
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": SCHEMA},
            },
            "max_tokens": 60,
        },
        is_valid,
    ),
    "json_object": ({"response_format": {"type": "json_object"}}, text_matches(r"\{.*")),
    "json": ({"structured_outputs": {"json": SCHEMA}, "max_tokens": 60, "n": 2}, is_valid),
    "regex": ({"structured_outputs": {"regex": r"é\d{4}"}}, text_matches("é[0-9]{4}")),
    "choice": ({"guided_choice": ["yes", "no"]}, text_matches("yes|no")),
    "grammar": ({"guided_grammar": 'root ::= "(" [ab] ")"'}, text_matches(r"\([ab]\)")),
}
COMPLETION = {
    "token ids": ({"prompt": [5, 6, 7]}, differs),
    "batch": ({"prompt": ["the", PROMPT]}, lambda choice, plain: choice == plain),
    "batch of ids": ({"prompt": [[5], [6, 7]], "n": 2}, differs),
    "add_special_tokens": ({"add_special_tokens": False}, differs),
    "logprobs": ({"logprobs": 3}, lambda c, _: len(c["top_logprobs"][0]) >= 3),
    "echo": ({"echo": True}, lambda choice, plain: choice["text"] == PROMPT + plain["text"]),
    "echo with logprobs": (
        {"echo": True, "logprobs": 1, "n": 2},
        lambda c, _: c["tokens"][:2] == ["<s>", "the"] and c["token_logprobs"][0] is None,
    ),
}
CHAT = {
    "content parts": (
        {"messages": [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]},
        lambda choice, plain: choice == plain,
    ),
    "top_logprobs": (
        {"logprobs": True, "top_logprobs": 2, "logit_bias": {"67": 100}},
        lambda c, _: (c["content"][0]["bytes"], len(c["content"][0]["top_logprobs"])) == ([97], 2),
    ),
    "chat_template_kwargs": ({"chat_template_kwargs": {"bos_token": "dog dog"}}, differs),
    "add_generation_prompt": ({"add_generation_prompt": False}, differs),
    "continue_final_message": ({"continue_final_message": True}, differs),
    "required tool": (
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99},
        calls("a", "b"),
    ),
    "named tool": ({"tools": TOOLS, "tool_choice": TOOLS[1], "max_tokens": 99}, calls("b")),
}
CASES = {f"completion: {k}": ({"prompt": PROMPT}, *v) for k, v in (EITHER | COMPLETION).items()}
CASES |= {f"chat: {k}": ({"messages": MESSAGES}, *v) for k, v in (EITHER | CHAT).items()}


@pytest.mark.parametrize("case", CASES)
def test_an_option_works_and_gives_the_same_on_every_route(ask, stack, aggregated, case):
    given, options, holds = CASES[case]
    options = given | options | {"cache_salt": case}  # so that there is something to hand off
    whole, local = ask(stack, **options), ask(aggregated, **options)
    streamed = ask(stack, **options, stream=True, stream_options={"include_usage": True})
    assert_handed_off(whole)
    assert local["splitserve"]["prefill_worker"] is None
    assert whole["choices"] == streamed["choices"] == local["choices"]
    assert whole["usage"]["total_tokens"] == streamed["usage"]["total_tokens"]
    assert whole["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in whole["choices"])
    assert holds(whole["choices"][-1], ask(aggregated, **given)["choices"][0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_bias_holds_from_the_first_token_and_leaves_nothing_held(ask, stack, count):
    reply = ask(stack, prompt=f"bias {count}", max_tokens=count, logit_bias={"67": 100})
    [choice] = reply["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([67] * count, "length")
    assert_handed_off(reply)
    stack.wait_until_nothing_is_held()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "end"), [("aab", ("a" * 24, "length")), ("aaa", ("", "stop"))])
def test_a_model_that_writes_one_letter_forever(ask, stack, stream, stop, end):
    reply = ask(stack, prompt="a", logit_bias={"67": 100}, stop=[stop], stream=stream)
    assert [(choice["text"], choice["finish_reason"]) for choice in reply["choices"]] == [end]


def test_a_prompt_sent_twice_is_cached_up_to_its_last_block(ask, stack):
    replies = [ask(stack, prompt=list(range(10, 75)), cache_salt="twice") for _ in range(2)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 64]


def test_seeded_choices_differ_repeat_and_share_their_prompt(ask, stack):
    first, again = (ask(stack, prompt=[9] * 40, n=3, temperature=1, cache_salt=s) for s in "12")
    assert len({choice["text"] for choice in first["choices"]}) == 3
    assert first["choices"] == again["choices"]
    assert first["splitserve"]["computed_prompt_tokens"] == first["usage"]["prompt_tokens"] == 40


def test_a_prompt_is_scored_as_transformers_scores_it_warm_or_cold(ask, stack, tiny):
    prompt = list(range(20, 120))
    options = {"prompt": prompt, "echo": True, "cache_salt": "scored", "max_tokens": 0}
    cold = ask(stack, **options, logprobs=0)
    ask(stack, **options | {"max_tokens": 1})
    warm = ask(stack, **options, logprobs=0)
    [choice] = cold["choices"]
    expected = Oracle(tiny).logprobs(prompt)[range(99), prompt[1:]].tolist()
    assert choice["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    assert (choice["token_ids"], choice["finish_reason"]) == ([], "length")
    assert warm["choices"] == cold["choices"]
    assert cold["splitserve"]["transferred_bytes"] == warm["splitserve"]["transferred_bytes"] == 0
    assert ask(stack, **options)["choices"][0]["text"] == choice["text"]


def test_usage_can_come_with_every_chunk(stack):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with stack.stream([5, 6], return_token_ids=True, stream_options=options) as response:
        *chunks, last = (json.loads(line[6:]) for line in response.iter_lines() if "{" in line)
    total = 2
    for chunk in chunks:
        total += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["total_tokens"] == total
    assert last["usage"]["total_tokens"] == 18


@pytest.mark.parametrize(
    ("http", "message"),
    [
        (
            {"prompt": ["the", "dog"], "n": 2, "echo": True, "guided_regex": "[a-z]{9}"},
            {
                "prompts": {"prompts": [{"text": "the"}, {"text": "dog"}]},
                "n": 2,
                "echo": True,
                "structured_output": {"regex": "[a-z]{9}"},
            },
        ),
        (
            {"messages": MESSAGES, "tools": TOOLS, "tool_choice": TOOLS[1]},
            {
                "chat": {
                    "messages": MESSAGES,
                    "tools": [{"name": name, "parameters": json.dumps(SCHEMA)} for name in "ab"],
                    "tool_choice": {"name": "b"},
                }
            },
        ),
    ],
    ids=["batch", "tool"],
)
def test_grpc_has_the_same_features(ask, stack, http, message):
    sampling = {"seed": 3, "max_tokens": 99, "frequency_penalty": 1, "logit_bias": {67: 2}}
    expected = ask(stack, **http, **sampling)
    with grpc.insecure_channel(stack.grpc) as channel:
        request = pb.GenerateRequest(**message, sampling=sampling)
        stream = list(InferenceStub(channel).Generate(request))
    for index, choice in enumerate(expected["choices"]):
        own = [part for part in stream if part.index == index]
        arguments = "".join(call.arguments for part in own for call in part.tool_calls)
        assert [token for part in own for token in part.token_ids] == choice["token_ids"]
        assert "".join(part.text for part in own) == choice["text"]
        assert arguments == "".join(text for _, text in choice["calls"].values())
    assert stream[-1].usage.completion_tokens == expected["usage"]["completion_tokens"]


def test_tokenize_and_detokenize_agree_with_transformers(stack, tiny):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny)
    ids = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    body = {"messages": MESSAGES, "return_token_strs": True}
    assert stack.http.post("/tokenize", json=body).json() == {
        "count": len(ids),
        "max_model_len": 768,
        "tokens": ids,
        "token_strs": theirs.convert_ids_to_tokens(ids),
    }
    text = theirs.decode(ids)
    assert stack.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
    assert (
        stack.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    )
    with grpc.insecure_channel(stack.grpc) as channel:
        stub = InferenceStub(channel)
        assert stub.Tokenize(pb.TokenizeRequest(chat={"messages": MESSAGES})).token_ids == ids
        assert stub.Tokenize(pb.TokenizeRequest(prompt="é")).token_ids == theirs.encode("é")
        assert stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text == text
