"""Prompts and options as wire messages. The router judges their values; only shapes fail here."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from splitserve.client.images import with_data_urls
from splitserve.client.options import ChatOptions, Conversation, Options, Prompt, TokenizeOptions
from splitserve.common.base.errors import InvalidRequestError
from splitserve.protos.v1 import inference_pb2 as wire
from splitserve.router.api.openai.messages import ChatMessage
from splitserve.router.api.openai.tools import AllowedChoice, Tool
from splitserve.router.core.images import Part, parts_of

_FORMS = ("json_object", "json_schema", "regex", "choice", "grammar")
_CHAT_ONLY = ChatOptions.__optional_keys__ - Options.__optional_keys__
_CHAT_SCALARS = _CHAT_ONLY - {"tools", "tool_choice", "chat_template_kwargs"}
_MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True, slots=True)
class Call:
    request: wire.GenerateRequest
    timeout: float | None


def completion_call(prompt: Prompt, options: Mapping[str, Any]) -> Call:
    call = _call(_set_among(options, Options))
    with _blaming("prompt"):
        if isinstance(prompt, str):
            call.request.prompt = prompt
        else:
            call.request.prompt_token_ids.CopyFrom(wire.TokenIds(ids=_listed(prompt)))
    return call


def chat_call(messages: Conversation, options: Mapping[str, Any]) -> Call:
    given = _set_among(options, ChatOptions)
    call = _call({name: value for name, value in given.items() if name not in _CHAT_ONLY})
    call.request.chat.CopyFrom(_chat(messages, given))
    return call


def tokenize_request(text: Conversation, options: Mapping[str, Any]) -> wire.TokenizeRequest:
    given = _set_among(options, TokenizeOptions)
    with _blaming("add_special_tokens"):
        request = wire.TokenizeRequest(add_special_tokens=given.pop("add_special_tokens", None))
    if not isinstance(text, str):
        request.chat.CopyFrom(_chat(text, given))
    elif given:
        raise InvalidRequestError(min(given), "needs messages, and not a text")
    else:
        with _blaming("prompt"):
            request.prompt = text
    return request


def detokenize_request(token_ids: Sequence[int]) -> wire.DetokenizeRequest:
    with _blaming("token_ids"):
        return wire.DetokenizeRequest(token_ids=_listed(token_ids))


def checked_timeout(seconds: float | None) -> float | None:
    with _blaming("timeout"):
        if seconds is not None and not 0 < seconds <= _MAX_TIMEOUT_SECONDS:
            raise ValueError(f"must be above 0 and at most {_MAX_TIMEOUT_SECONDS} seconds")
    return seconds


def _set_among(options: Mapping[str, Any], known: Any) -> dict[str, Any]:
    if unknown := options.keys() - known.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {name: value for name, value in options.items() if value is not None}


def _call(given: dict[str, Any]) -> Call:
    call = Call(wire.GenerateRequest(), checked_timeout(given.pop("timeout", None)))
    if given.get("json_object") is False:
        del given["json_object"]
    if len(forms := [name for name in _FORMS if name in given]) > 1:
        raise InvalidRequestError(forms[1], f"cannot be combined with {forms[0]}")
    for name, value in given.items():
        with _blaming(name):
            call.request.MergeFrom(wire.GenerateRequest(**_fields_for(name, value)))
    return call


def _fields_for(option: str, value: Any) -> dict[str, Any]:
    match option:
        case "stop":
            return {"stop": [value] if isinstance(value, str) else value}
        case "allowed_token_ids" | "bad_words":
            if not (items := _listed(value)) and option == "allowed_token_ids":
                raise ValueError("must not be empty")  # on the wire, that allows all
            return {"sampling": {option: items}}
        case "lora":
            return {"model": value}
        case "choice":
            return {"structured_output": {"choice": {"values": _listed(value)}}}
        case "json_schema":
            schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
            return {"structured_output": {"json_schema": _as_json(schema)}}
        case _ if option in _FORMS:
            return {"structured_output": {option: value}}
        case _ if option in wire.SamplingParams.DESCRIPTOR.fields_by_name:
            return {"sampling": {option: value}}
        case _:
            return {option: value}


def _chat(messages: Conversation, given: dict[str, Any]) -> wire.Chat:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    with _blaming("messages"):
        chat = wire.Chat(messages=[_message(turn, i) for i, turn in enumerate(_listed(turns))])
    with _blaming("tools"):
        chat.tools.extend(_tool(tool) for tool in _listed(given.get("tools", ())))
    with _blaming("tool_choice"):
        if (choice := given.get("tool_choice", "auto")) != "auto":
            chat.tool_choice.CopyFrom(_tool_choice(choice))
    for name in given.keys() & _CHAT_SCALARS:
        with _blaming(name):
            setattr(chat, name, given[name])
    with _blaming("chat_template_kwargs"):
        chat.template_kwargs = _as_json(given.get("chat_template_kwargs", ""))
    return chat


def _tool_choice(choice: str | Mapping[str, Any]) -> wire.ToolChoice:
    if choice in ("none", "required"):
        return wire.ToolChoice(none=True) if choice == "none" else wire.ToolChoice(required=True)
    if isinstance(choice, str):
        return wire.ToolChoice(name=choice)
    if choice.get("type") != "allowed_tools":
        return wire.ToolChoice(name=(choice.get("custom") or _function(choice))["name"])
    allowed = AllowedChoice.model_validate(choice, strict=False).allowed_tools
    names, required = [tool.name for tool in allowed.tools], allowed.mode == "required"
    return wire.ToolChoice(allowed=wire.AllowedTools(names=names, required=required))


def _message(turn: Any, place: int) -> wire.ChatMessage:
    turn = turn.model_dump() if hasattr(turn, "model_dump") else turn
    if not isinstance(turn, Mapping):
        raise TypeError("each must be a dict with a role and a content")
    calls = [
        call if call.get("custom") else {**call, "function": _function(call)}
        for call in turn.get("tool_calls") or ()
    ]
    turn = {**turn, "tool_calls": calls, "content": with_data_urls(turn.get("content"))}
    message = ChatMessage.model_validate(turn, strict=False).plain(place)
    if images := message.pop("images", None):
        message["parts"] = map(_part, parts_of(message.pop("content"), images))
    return wire.ChatMessage(
        tool_calls=[_tool_call(call) for call in message.pop("tool_calls", ())], **message
    )


def _part(part: Part) -> wire.ContentPart:
    if isinstance(part, str):
        return wire.ContentPart(text=part)
    if part.url:
        raise ValueError("only the HTTP APIs fetch images. Give its bytes, a Path or a data: URL")
    return wire.ContentPart(image=part.data)


def _tool_call(call: Mapping[str, Any]) -> wire.ToolCall:
    function = call["function"]
    arguments = _as_json(function["arguments"] or "")
    return wire.ToolCall(id=call["id"], name=function["name"], arguments=arguments)


def _tool(tool: Mapping[str, Any]) -> wire.Tool:
    if tool.get("custom") and (custom := Tool.model_validate(tool, strict=False).custom):
        grammar = custom.grammar()
        text = wire.CustomInput(**{grammar.syntax: grammar.definition} if grammar else {})
        return wire.Tool(name=custom.name, description=custom.description or "", custom=text)
    function = dict(_function(tool))
    parameters = _as_json(function.pop("parameters", None) or "")  # they may be JSON already
    plain = Tool.model_validate({**tool, "function": function}, strict=False).plain()
    return wire.Tool(
        name=plain.name, description=plain.description, parameters=parameters, strict=plain.strict
    )


def _function(wrapped_or_not: Mapping[str, Any]) -> Mapping[str, Any]:
    function: Mapping[str, Any] = wrapped_or_not.get("function", wrapped_or_not)
    return function


def _as_json(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=dict)


def _listed(items: Any) -> list[Any]:
    """These would be taken apart into characters, bytes or keys."""
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"must be a list, not a {type(items).__name__}")
    return list(items.tolist() if hasattr(items, "tolist") else items)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(field, f"{error} is missing") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InvalidRequestError(field, f"{where}: {problem['msg']}") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError, OSError) as error:
        raise InvalidRequestError(field, str(error)) from None
