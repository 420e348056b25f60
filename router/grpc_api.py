"""`splitserve.v1.Inference`."""

from contextlib import aclosing

from splitserve.common.errors import InvalidRequestError
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceServicer
from splitserve.router.fleet import Fleet
from splitserve.router.request import Conversation, Request
from splitserve.router.router import Router


class InferenceService(InferenceServicer):
    def __init__(self, router: Router[Fleet]) -> None:
        self._router = router

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            errors_as_status(context),
            aclosing(self._router.generate(_read(request))) as stream,
        ):
            async for response in stream:
                await context.write(response)


def _read(message: GenerateRequest) -> Request:
    sampling = {field.name: value for field, value in message.sampling.ListFields()}
    return Request(
        model=message.model,
        input=_read_input(message),
        stop=list(message.stop),
        stop_token_ids=list(sampling.pop("stop_token_ids", ())),
        ignore_eos=sampling.pop("ignore_eos", False),
        sampling=sampling,
        cache_salt=message.cache_salt,
        priority=message.priority,
    )


def _read_input(message: GenerateRequest) -> str | list[int] | Conversation:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "prompt_token_ids":
            return list(message.prompt_token_ids.ids)
        case "chat":
            turns = message.chat.messages
            return Conversation([{"role": turn.role, "content": turn.content} for turn in turns])
        case _:
            raise InvalidRequestError("prompt", "set one of prompt, prompt_token_ids and chat")
