"""vLLM's routes that load and unload an adapter. Here they act on the whole fleet."""

from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import Body, receive_body
from splitserve.router.pipeline.adapter_names import load_adapter, unload_adapter


class UnloadBody(Body):
    lora_name: str
    """What clients give as `model`."""


class LoadBody(UnloadBody):
    lora_path: str
    """A folder that the routers and the workers all have, or a hub id."""
    load_inplace: bool | None = None
    """Replaces an adapter of that name."""
    base_model_name: str | None = None
    """The served model that it adapts. Default: the first."""


def adapter_operations(api: HttpApi) -> list[Operation]:
    router = api.router

    async def load(request: Request, replaces: bool = False) -> Response:
        body = LoadBody.parse(await receive_body(request))
        fleet, name = router.fleet(body.base_model_name), body.lora_name
        with router.admitted():
            await load_adapter(
                router.fleets, fleet, name, body.lora_path, replaces or bool(body.load_inplace)
            )
        return PlainTextResponse(f"The adapter {name!r} is loaded.\n")

    async def unload(request: Request) -> Response:
        name = UnloadBody.parse(await receive_body(request)).lora_name
        await unload_adapter(router.fleets, name)
        return PlainTextResponse(f"The adapter {name!r} is unloaded.\n")

    named = {"lora_name": "sql"}
    example = named | {"lora_path": "/adapters/sql"}
    return [
        Operation("POST", "/v1/load_lora_adapter", load, "Admin: adds a LoRA adapter.", None,
                  LoadBody, example, media_type="text/plain"),
        Operation("POST", "/load_lora_adapter", partial(load, replaces=True),
                  "Admin: adds or replaces one, as prime-rl asks.", None, LoadBody, example,
                  media_type="text/plain"),
        Operation("POST", "/v1/unload_lora_adapter", unload, "Admin: removes one.", None,
                  UnloadBody, named, media_type="text/plain"),
    ]  # fmt: skip
