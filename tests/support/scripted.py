"""A back end that says what a test tells it to, and models that write tool calls."""

import asyncio
import math
import shutil
from functools import partial
from types import SimpleNamespace

import tokenizers

from splitserve.common.sampling.params import Limits
from splitserve.common.wire.catalog import Catalog
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import post

# How each family's template writes a call, and its markers, which are special tokens.
FAMILIES = {
    "hermes": ("<tool_call>\n{{ f | tojson }}\n</tool_call>", ["<tool_call>", "</tool_call>"]),
    "hermes in plain text": ("<tool_call>\n{{ f | tojson }}\n</tool_call>", []),
    "llama3": (
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        ["<|python_tag|>"],
    ),
    "mistral": ("[TOOL_CALLS][{{ f | tojson }}]", ["[TOOL_CALLS]"]),
    "mistral with args": (
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    ),
}
_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
)


def family_model(tiny, folder, family):
    """Its template thinks, and ends with the variable `opening`."""
    call, markers = FAMILIES[family]
    shutil.copytree(tiny, folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("CALL", call))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    tokenizer.add_tokens(["<think>", "</think>"] if markers else [])
    tokenizer.save(str(folder / "tokenizer.json"))
    return ServedModel.load(ServingSettings(model=str(folder)))


class ScriptedBackend:
    """Each choice gets its text, or with `None` never ends. The choices take turns.

    A list of tokens, in place of a text, ends as if at `max_tokens`.
    """

    def __init__(self, model, *texts, tokens_per_message=1):
        self.model = model
        self.dispatches = []
        self.open = self.sent = 0
        self.failures = {}  # by the count of messages sent
        self._texts = texts
        self._step = tokens_per_message

    def limits(self):
        return Limits(self.model.tokenizer.size, 2**20, 2**20)

    catalog = Catalog()

    def capacity(self):
        return math.inf

    def generate(self, dispatch):
        dismissed = set()
        responses = partial(self._responses, dispatch, dismissed)
        return SimpleNamespace(responses=responses, dismiss=dismissed.add)

    async def _responses(self, dispatch, dismissed):
        self.dispatches.append(dispatch)
        self.open += 1
        try:
            for message in self._messages(dispatch, dismissed):
                await asyncio.sleep(0)
                if failure := self.failures.get(self.sent):
                    raise failure
                self.sent += 1
                yield message
        finally:
            self.open -= 1

    def _messages(self, dispatch, dismissed):
        if dispatch.params.prompt_logprobs is not None:
            entries = _scores(dispatch.prompt[1:], dispatch.params.prompt_logprobs)
            yield DecodeResponse(prompt_logprobs=entries)
        left = {choice: self._tokens(self._texts[choice]) for choice in range(dispatch.n)}
        while left:
            for choice, tokens in list(left.items()):
                if choice in dismissed or tokens == []:
                    del left[choice]
                    continue
                part = [5] * self._step if tokens is None else tokens[: self._step]
                left[choice] = tokens and tokens[self._step :]
                is_cut = isinstance(self._texts[choice], list)
                ending = FINISH_REASON_LENGTH if is_cut else FINISH_REASON_STOP
                yield DecodeResponse(
                    choice=choice,
                    token_ids=part,
                    logprobs=_scores(part, dispatch.params.logprobs),
                    finish_reason=ending if left[choice] == [] else None,
                )

    def _tokens(self, text):
        if not isinstance(text, str):
            return text
        return [*self.model.tokenizer.encode(text, False), min(self.model.eos_ids)]


async def ask(backend, **body):
    """The HTTP response to a completion, or to a chat if there are `messages`."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return await post(backend, route, **body)


async def only_choice(model, script, **body):
    """It must be the same whether the tokens come one by one or all at once."""
    choices = []
    for step in (1, 1000):
        reply = await ask(ScriptedBackend(model, script, tokens_per_message=step), **body)
        assert reply.status_code == 200, reply.text
        [choice] = reply.json()["choices"]
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
        choices.append(choice | {"generated": reply.json()["usage"]["completion_tokens"]})
    assert choices[0] == choices[1]
    return choices[0]


def parts_of(choice):
    """A chat's thinking, its text, and each call's name and arguments."""
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    named = [(call["name"], call["arguments"]) for call in calls]
    return message.get("reasoning_content", ""), message["content"] or "", named


def _scores(tokens, alternatives):
    if alternatives is None:
        return []
    top = [{"token_id": 100 + rank, "logprob": -rank - 0.5} for rank in range(alternatives)]
    return [{"logprob": -token, "top": top} for token in tokens]
