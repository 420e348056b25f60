"""`splitserve.v1.Inference`."""

import hashlib
from collections.abc import AsyncIterator, Sized
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any, cast

import grpc

from splitserve.common.base.errors import InvalidRequestError, RequestError
from splitserve.common.base.tasks import Watchdog
from splitserve.common.rpc.bearer import bearer_of
from splitserve.common.rpc.status import ACCEPTED, REFUSED, Context, errors_as_status
from splitserve.common.sampling.params import MAX_ALLOWED_TOKENS, MAX_BIASED_TOKENS, MAX_STOP_TOKENS
from splitserve.common.telemetry.tracing import CARRIER_KEYS
from splitserve.protos.v1 import inference_pb2 as pb
from splitserve.protos.v1.inference_pb2_grpc import InferenceServicer
from splitserve.router.core import events
from splitserve.router.core.callers import Callers
from splitserve.router.core.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AllowedTools,
    Conversation,
    Effort,
    NamedTool,
    Tool,
    ToolChoice,
    custom_arguments,
)
from splitserve.router.core.errors import RateLimitError, StoppingError
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.core.images import ImageFile, Part, content_of
from splitserve.router.core.json_input import MAX_NODES, Json, ValueCounter, read_object
from splitserve.router.core.request import (
    MAX_BAD_WORDS,
    MAX_PROMPT_TOKENS_IN_ALL,
    MAX_PROMPTS,
    MAX_STOP_STRINGS,
    Prompt,
    PromptBatch,
    Request,
)
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.core.tenants import Tenant
from splitserve.router.http.access import NEEDS_API_KEY
from splitserve.router.pipeline.parse_queues import parsed
from splitserve.router.pipeline.resume import StreamCursor
from splitserve.router.pipeline.router import UNREAD_SECONDS, Router
from splitserve.router.telemetry.timeline import REQUEST_ID_KEY

_CALLER_KEYS = {*CARRIER_KEYS, REQUEST_ID_KEY}
_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class InferenceService(InferenceServicer):
    def __init__(self, router: Router[Any], callers: Callers) -> None:
        self._router = router
        self._callers = callers

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        router, point = self._router, request.resume_point

        def read() -> tuple[Request, bytes]:
            request.ClearField("resume_point")
            digest = hashlib.sha256(request.SerializeToString(deterministic=True)).digest()
            return replace(read_request(request), tenant=tenant), digest

        async with self._serving(context) as tenant:
            await context.send_initial_metadata([ACCEPTED])
            caller = {
                k: str(v) for k, v in context.invocation_metadata() or () if k in _CALLER_KEYS
            }
            with (
                router.monitor.reading("grpc", caller, tenant.name) as timeline,
                router.admitted(tenant),
            ):
                asked, digest = await parsed(request.ByteSize(), read)
                key = self._callers.stream_key
                cursor = StreamCursor.open(key, asked, digest, timeline, "resume_point", point)
            async with aclosing(router.generate(asked, timeline, cursor)) as stream:
                await _write_all(context, stream, cursor)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._serving(context) as tenant:
            given: str | Conversation = request.prompt
            if request.WhichOneof("input") is None:
                raise InvalidRequestError("prompt", "set one of prompt and chat")
            if request.HasField("chat"):
                with self._router.admitted(tenant):
                    given = await parsed(request.ByteSize(), lambda: _read_chat(request.chat))
            add_special_tokens = _optional(request, "add_special_tokens")
            return await self._router.tokenize(request.model, given, add_special_tokens, tenant)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._serving(context) as tenant:
            ids = request.token_ids
            text = await self._router.detokenize(request.model, ids, "token_ids", tenant=tenant)
            return pb.DetokenizeResponse(text=text)

    @asynccontextmanager
    async def _serving(self, context: Context) -> AsyncIterator[Tenant]:
        header = dict(tuple(context.invocation_metadata() or ())).get("authorization", "")
        if (tenant := self._callers.with_key(bearer_of(header))) is None:  # it was just withdrawn
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, NEEDS_API_KEY)
        async with errors_as_status(context):
            try:
                yield tenant
            except RequestError as error:
                trailers = {} if isinstance(error, StoppingError) else dict([REFUSED])
                if isinstance(error, RateLimitError):
                    trailers |= error.headers | self._router.quotas.headers(tenant)
                context.set_trailing_metadata(tuple(trailers.items()))
                raise


async def _write_all(
    context: Context, stream: AsyncIterator[ReplyUpdate], cursor: StreamCursor | None
) -> None:
    try:
        async with Watchdog.of(UNREAD_SECONDS) as unread:
            async for update in stream:
                if not update.is_replayed:
                    response = render(update)
                    response.resume_point = cursor.point().decode() if cursor else ""
                    with unread:
                        await context.write(response)
    except TimeoutError:
        raise RequestError(f"the stream was left unread for {UNREAD_SECONDS} s") from None


def render(update: ReplyUpdate) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        request_id=update.request_id, index=update.choice, token_ids=update.token_ids
    )
    for event in update.events:
        match event:
            case events.Text():
                response.text += event.text
            case events.Thinking():
                response.reasoning_content = event.text
            case events.CallStart():
                response.tool_calls.add(
                    index=event.index, id=event.id, name=event.name, custom=event.is_custom
                )
            case events.CallArguments():
                calls = response.tool_calls
                (calls[-1] if calls else calls.add(index=event.index)).arguments += event.text
            case events.PromptTokens():
                response.prompt_token_ids.extend(event.token_ids)
                response.prompt_logprobs.extend(event.logprobs)
                response.prompt_text_offsets.extend(event.text_offsets)
            case events.Finish():
                response.finish_reason = _FINISH_REASONS[event.reason]
    if update.logprobs:
        response.logprobs.extend(update.logprobs)
    if update.usage is not None:
        response.usage.CopyFrom(update.usage)
    if update.route is not None:
        response.route.CopyFrom(update.route)
    return response


def read_request(message: pb.GenerateRequest) -> Request:
    sampling = {field.name: value for field, value in message.sampling.ListFields()}
    _at_most(MAX_STOP_STRINGS, message.stop, "stop")
    _at_most(MAX_STOP_TOKENS, message.sampling.stop_token_ids, "stop_token_ids")
    _at_most(MAX_BIASED_TOKENS, message.sampling.logit_bias, "logit_bias")
    _at_most(MAX_ALLOWED_TOKENS, message.sampling.allowed_token_ids, "allowed_token_ids")
    _at_most(MAX_BAD_WORDS, message.sampling.bad_words, "bad_words")
    if "logit_bias" in sampling:
        sampling["logit_bias"] = dict(sampling["logit_bias"])
    return Request(
        model=message.model,
        input=_read_input(message),
        stop=list(message.stop),
        stop_token_ids=list(sampling.pop("stop_token_ids", ())),
        ignore_eos=sampling.pop("ignore_eos", False),
        allowed_token_ids=list(sampling.pop("allowed_token_ids", ())) or None,
        bad_words=list(sampling.pop("bad_words", ())),
        sampling=sampling,
        cache_salt=message.cache_salt,
        priority=message.priority,
        n=message.n if message.HasField("n") else 1,
        echo=message.echo,
        structured_output=_read_structured_output(message.structured_output),
        add_special_tokens=_optional(message, "add_special_tokens"),
        skip_special_tokens=_optional(message, "skip_special_tokens") is not False,
        include_stop_str_in_output=message.include_stop_str_in_output,
        usage_in_every_message=message.continuous_usage_stats,
        return_prompt_token_ids=message.return_prompt_token_ids,
    )


def _read_input(message: pb.GenerateRequest) -> Prompt | PromptBatch:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "prompt_token_ids":
            _at_most(MAX_PROMPT_TOKENS_IN_ALL, message.prompt_token_ids.ids, "prompt")
            return list(message.prompt_token_ids.ids)
        case "chat":
            return _read_chat(message.chat)
        case "prompts":
            prompts = message.prompts.prompts
            _at_most(MAX_PROMPTS, prompts, "prompt")
            tokens = sum(len(prompt.token_ids.ids) for prompt in prompts)
            _at_most(MAX_PROMPT_TOKENS_IN_ALL, range(tokens), "prompt")
            return PromptBatch([prompt.text or list(prompt.token_ids.ids) for prompt in prompts])
    raise InvalidRequestError("prompt", "set one of prompt, prompt_token_ids, prompts and chat")


def _read_chat(chat: pb.Chat) -> Conversation:
    _at_most(MAX_MESSAGES, chat.messages, "messages")
    _at_most(MAX_TOOLS, chat.tools, "tools")
    _at_most(MAX_MESSAGES, range(sum(len(turn.tool_calls) for turn in chat.messages)), "messages")
    _at_most(MAX_NODES, range(sum(len(turn.parts) for turn in chat.messages)), "messages")
    counter = ValueCounter("tools")
    return Conversation(
        [_read_turn(turn) for turn in chat.messages],
        [_read_tool(tool, counter) for tool in chat.tools],
        _read_tool_choice(chat.tool_choice),
        _optional(chat, "parallel_tool_calls") is not False,
        read_object(chat.template_kwargs or "{}", "template_kwargs"),
        _optional(chat, "add_generation_prompt"),
        chat.continue_final_message,
        cast(Effort, chat.reasoning_effort) or None,
        None if chat.thinking_token_budget == -1 else _optional(chat, "thinking_token_budget"),
    )


def _read_tool(tool: pb.Tool, counter: ValueCounter) -> Tool:
    if not tool.HasField("custom"):
        parameters = read_object(tool.parameters, "tools", counter) if tool.parameters else None
        return Tool(tool.name, tool.description, parameters, tool.strict)
    if tool.parameters:
        raise InvalidRequestError("tools", "a custom tool has no parameters")
    syntax = tool.custom.WhichOneof("grammar")
    return Tool.custom(tool.name, tool.description, syntax, tool.custom.regex or tool.custom.lark)


def _read_turn(turn: pb.ChatMessage) -> Json:
    message = {"role": turn.role, "content": ""} | {f.name: v for f, v in turn.ListFields()}
    message["tool_calls"] = [_read_call(call) for call in turn.tool_calls]
    if message.pop("parts", None):
        message |= content_of([*filter(None, [turn.content]), *map(_read_part, turn.parts)])
    return message


def _read_part(part: pb.ContentPart) -> Part:
    return ImageFile(part.image) if part.HasField("image") else part.text


def _read_call(call: pb.ToolCall) -> Json:
    arguments = custom_arguments(call.arguments) if call.custom else call.arguments
    return {"id": call.id, "function": {"name": call.name, "arguments": arguments}}


def _read_tool_choice(choice: pb.ToolChoice) -> ToolChoice:
    if choice.HasField("name"):
        return NamedTool(choice.name)
    if choice.HasField("allowed"):
        _at_most(MAX_TOOLS, choice.allowed.names, "tool_choice")
        return AllowedTools(frozenset(choice.allowed.names), choice.allowed.required)
    return "none" if choice.none else "required" if choice.required else "auto"


def _read_structured_output(output: pb.StructuredOutput) -> StructuredOutput | None:
    kind = output.WhichOneof("form")
    if kind is None or (kind == "json_object" and not output.json_object):
        return None
    _at_most(MAX_NODES, output.choice.values, "structured_output")
    value = list(output.choice.values) if kind == "choice" else getattr(output, kind)
    return StructuredOutput.of("structured_output", kind.removesuffix("_schema"), value)


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _at_most(most: int, items: Sized, field: str) -> None:
    """Checked before they become Python objects, which holds the GIL."""
    if len(items) > most:
        raise InvalidRequestError(field, f"at most {most} items are allowed, not {len(items)}")
