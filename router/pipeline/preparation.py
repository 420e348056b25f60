"""Checks and tokenises a request, and fills in its defaults."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.base.images import PromptImage
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.protos.v1.decode_pb2 import Grammar
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.request import (
    MAX_ECHOED_ENTRIES,
    MAX_PROMPT_TOKENS_IN_ALL,
    Prompt,
    Request,
)
from splitserve.router.grammar.assembly import GrammarSource, assemble_grammar
from splitserve.router.grammar.checker import GrammarChecker
from splitserve.router.pipeline.token_rules import bad_word_ids, thinking_budget
from splitserve.router.text.markup import ReplyMarkup, find_beginning
from splitserve.router.text.prompts import Encoded, detokenize, encode, field_of
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.stops import StopStrings
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats import FALLBACK_FORMAT

# Each choice parses the calls that a continued message has begun, while other streams wait.
MAX_CONTINUED_CALL_CHARACTERS = 2**18
_ENTRIES_PER_ROUTE = 16  # a token's experts take about as much memory as so many alternatives


@dataclass(frozen=True, slots=True)
class PreparedPrompt:
    tokens: list[int]
    params: SamplingParams
    text: str  # of token ids only if it is to be echoed
    offsets: list[int]  # of the tokens in the text, only if it is echoed with logprobs
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Prepared:
    prompts: list[PreparedPrompt]
    markup: ReplyMarkup
    grammar: GrammarSource | None
    eos_ids: list[int]
    stops: StopStrings
    namespace: CacheNamespace  # but for the weights, which are those of the worker that gets it
    stable_tokens: int  # as in `DecodeRequest`

    async def checked_grammar(self, checker: GrammarChecker, tenant: str = "") -> Grammar | None:
        if (source := self.grammar) is None:
            return None
        definition = await checker.compile(source, tenant)
        return Grammar(definition=definition, end_token_ids=self.eos_ids, field=source.field)


def prepare(request: Request, model: ServedModel, limits: Limits, id_: str = "") -> Prepared:
    """A default seed derives from the request's id, which is random and survives a resume."""
    eos_ids = sorted(token for token in model.eos_ids if 0 <= token < limits.vocab_size)
    chat = request.input if isinstance(request.input, Conversation) else None
    stop_ids = frozenset(request.stop_token_ids + ([] if request.ignore_eos else eos_ids))
    if chat is not None and chat.must_call:
        # Like stop strings, tokens of ordinary text would only cut the call short.
        limits.check_ids("stop_token_ids", stop_ids)
        stop_ids = frozenset(t for t in stop_ids if t in eos_ids or model.tokenizer.is_added(t))
    token_sets = {
        "stop_token_ids": stop_ids,
        "allowed_token_ids": frozenset(request.allowed_token_ids or ()),
        "bad_word_ids": bad_word_ids(request.bad_words, model.tokenizer),
    }
    _check_size_of_token_sets(token_sets, len(request.prompts))
    prompts, room = [], MAX_PROMPT_TOKENS_IN_ALL
    for number, given in enumerate(request.prompts):
        text, tokens, images = _read_prompt(given, request, model, limits)
        if (room := room - len(tokens)) < 0:
            raise InvalidRequestError("prompt", f"at most {MAX_PROMPT_TOKENS_IN_ALL} tokens in all")
        seed = int.from_bytes(hashlib.sha256(f"{id_} {number}".encode()).digest()[:8]) >> 1
        params = _sampling(request, model, limits.max_length - len(tokens), seed, token_sets)
        limits.check_sampling(tokens, params)
        offsets = _offsets(given, text, request, model)
        prompts.append(PreparedPrompt(tokens, params, text, offsets, images))
    _check_size_of_echo(request, prompts)

    markup = ReplyMarkup() if chat is None else _markup(chat, prompts[0].text, model)
    _check_size_of_continued_calls(markup, request.n)
    if chat is not None and (budget := thinking_budget(chat, markup, model.tokenizer)):
        prompts = [replace(p, params=replace(p.params, thinking_budget=budget)) for p in prompts]
    if grammar := assemble_grammar(request.structured_output, markup, model.tokenizer):
        _check_that_it_can_end(grammar, request, eos_ids)
    stops = _stops(request, markup, stop_ids, model.tokenizer)
    namespace = CacheNamespace(salt=request.salt)
    stable_tokens = 0 if chat is None else _stable_tokens(prompts[0], model)
    return Prepared(prompts, markup, grammar, eos_ids, stops, namespace, stable_tokens)


def _stable_tokens(prompt: PreparedPrompt, model: ServedModel) -> int:
    """Templates end a prompt with markers of thinking that they leave out of a past turn."""
    if not (markers := model.thinking_format.markers_at_end(prompt.text)):
        return 0
    return max(0, len(prompt.tokens) - len(model.tokenizer.encode(markers, False)))


def _read_prompt(given: Prompt, request: Request, model: ServedModel, limits: Limits) -> Encoded:
    if isinstance(given, list):
        limits.check_prompt(given, request.ids_field)
        return Encoded(detokenize(given, model, "prompt") if request.echo else "", given)
    add_special, salt = request.add_special_tokens, request.salt
    encoded = encode(given, model, add_special, limits.max_length, limits.too_long, salt)
    limits.check_prompt(encoded.tokens, field_of(given))
    return encoded


def _offsets(given: Prompt, text: str, request: Request, model: ServedModel) -> list[int]:
    if not (request.echo and "logprobs" in request.sampling):
        return []
    if isinstance(given, list):
        return [min(offset, len(text)) for offset in model.tokenizer.decoded_offsets(given)]
    return model.tokenizer.offsets(text, request.add_special_tokens is not False)


def _sampling(
    request: Request, model: ServedModel, room: int, seed: int, token_sets: dict[str, Any]
) -> SamplingParams:
    defaults = {"max_tokens": room, "seed": seed}
    values: dict[str, Any] = defaults | model.sampling_defaults | request.sampling
    if request.fits_max_tokens:
        values["max_tokens"] = min(values["max_tokens"], room)
    # A worker takes max_tokens 0 only for a prompt that it is to score.
    if request.echo and ("logprobs" in values or values["max_tokens"] == 0):
        values.setdefault("prompt_logprobs", values.get("logprobs", 0))
    return SamplingParams(**values, **token_sets)


def _check_size_of_token_sets(token_sets: dict[str, Any], prompts: int) -> None:
    """They are checked, and sent to a worker, with each prompt."""
    sizes = {
        "allowed_token_ids": len(token_sets["allowed_token_ids"]),
        "bad_words": sum(map(len, token_sets["bad_word_ids"])),
    }
    for field, size in sizes.items():
        if prompts * size > MAX_PROMPT_TOKENS_IN_ALL:
            rule = f"may have {MAX_PROMPT_TOKENS_IN_ALL} tokens, counted once for each prompt"
            raise InvalidRequestError(field, rule)


def _check_size_of_echo(request: Request, prompts: list[PreparedPrompt]) -> None:
    """It costs the workers next to nothing, so nothing else bounds what the router must hold."""
    alternatives = prompts[0].params.prompt_logprobs
    asked = {
        "echo": request.echo,
        "prompt_logprobs": alternatives is not None,
        "return_token_ids": request.return_prompt_token_ids,
    }
    if any(asked.values()):
        each = (
            1 + (alternatives or 0) + _ENTRIES_PER_ROUTE * prompts[0].params.return_routed_experts
        )
        entries = request.n * sum(len(p.tokens) for p in prompts) * each
        if entries > MAX_ECHOED_ENTRIES:
            raise InvalidRequestError(
                next(field for field in asked if asked[field]),
                f"would give {entries} tokens and alternatives, of {MAX_ECHOED_ENTRIES} at most. "
                "Lower n or the logprobs, or send fewer prompts",
            )


def _markup(chat: Conversation, prompt: str, model: ServedModel) -> ReplyMarkup:
    tool_format, thinking_format = model.tool_format, model.thinking_format
    header = tool_format.text_header if tool_format else ""
    thinking, given = find_beginning(chat, prompt, model.thinks, thinking_format, header)
    if not (tools := tuple(chat.callable_tools)):
        tool_format = tool_format if header else None
    elif tool_format is None:
        if not chat.must_call:
            raise _no_tool_format(model)
        tool_format = FALLBACK_FORMAT  # a grammar can hold any model to any format
    return ReplyMarkup(
        thinking,
        tool_format,
        tools,
        chat.must_call,
        chat.may_call_several,
        given,
        thinking_format,
        withholds_tools=0 < len(tools) < len(chat.tools),
    )


def _no_tool_format(model: ServedModel) -> InvalidRequestError:
    advice = "Set tool_choice to 'required' or to a tool"
    if model.chat_template is not None and model.chat_template.sample_call:
        problem = f"writes tool calls in a format that the server cannot read. {advice}."
    else:
        problem = (
            f"shows no known format of tool calls. {advice}, "
            "or start the server with --tool-format."
        )
    return InvalidRequestError("tools", f"this model's chat template {problem}")


def _check_size_of_continued_calls(markup: ReplyMarkup, n: int) -> None:
    length = markup.tool_format.length_of_calls(markup.given) if markup.tool_format else 0
    if n * length > MAX_CONTINUED_CALL_CHARACTERS:
        raise InvalidRequestError(
            "messages",
            f"the last one's tool calls may have {MAX_CONTINUED_CALL_CHARACTERS} characters, "
            "counted once for each of the n choices",
        )


def _stops(
    request: Request, markup: ReplyMarkup, stop_ids: frozenset[int], tokenizer: Tokenizer
) -> StopStrings:
    if not request.stop or markup.must_call:  # which leaves the reply no answer to stop
        return StopStrings()
    markers = markup.markers
    trimmed = () if request.include_stop_str_in_output else stop_ids
    hidden = {
        token: spelling
        for token, spelling in tokenizer.specials.items()
        if token in trimmed or (request.skip_special_tokens and spelling not in markers)
    }
    return StopStrings.of(request.stop, request.include_stop_str_in_output, hidden)


def _check_that_it_can_end(grammar: GrammarSource, request: Request, eos_ids: list[int]) -> None:
    if not eos_ids:
        raise InvalidRequestError(grammar.field, "needs a model with an end-of-sequence token")
    asked = {"ignore_eos": request.ignore_eos, "min_tokens": request.sampling.get("min_tokens")}
    for name, value in asked.items():
        if value:
            raise InvalidRequestError(name, f"cannot be combined with {grammar.field}")
