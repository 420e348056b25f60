"""The routes through which a trainer directs a fleet, under the names that vLLM gives them."""

from functools import partial

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.wire.catalog import PAUSE, SLEEP
from splitserve.router.fleet.commands import FleetCommands
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import Body, Items, asking_for, json_response, receive_body
from splitserve.router.pipeline.orders import Mode, set_hold, update_weights


class UpdateBody(Body):
    unsupported = asking_for("weights sent through vLLM's own NCCL group", update_info=[])

    weight_dir: str | None = None
    """A checkpoint of the same architecture, which every worker can read."""
    offers: Items[str] | None = None
    """Or the address of each trainer rank's `splitserve.WeightOffer`."""
    mode: Mode | None = None
    """Whether open requests finish first (the default), go on under the new weights, or end."""

    def where(self) -> str | list[str]:
        if (self.weight_dir is None) == (self.offers is None):
            raise InvalidRequestError("weight_dir", "set one of weight_dir and offers")
        return self.weight_dir or "" if self.offers is None else self.offers


class Done(Struct):
    status: str = "ok"


class Updated(Done, kw_only=True):
    weight_version: str


def training_operations(api: HttpApi) -> list[Operation]:
    def fleet_of(request: Request) -> FleetCommands:
        return FleetCommands(api.router.fleet(request.query_params.get("model")))

    async def update(request: Request) -> Response:
        body = UpdateBody.parse(await receive_body(request))
        version = await update_weights(fleet_of(request), body.where(), body.mode or "wait")
        return json_response(Updated(weight_version=version))

    async def hold(name: str, begins: bool, request: Request) -> Response:
        mode = request.query_params.get("mode", "keep") if begins else None
        await set_hold(fleet_of(request), name, mode)
        return json_response(Done())

    async def reset(request: Request) -> Response:
        await fleet_of(request).reset_prefix_cache()
        return json_response(Done())

    one, how = ("model",), ("model", "mode")
    return [
        Operation("POST", "/update_weights", update, "Admin: switches a model's weights.",
                  Updated, UpdateBody, {"weight_dir": "/checkpoints/step-1"}, one),
        Operation("POST", "/pause", partial(hold, PAUSE, True), "Admin: holds all requests.",
                  Done, query=how),
        Operation("POST", "/resume", partial(hold, PAUSE, False), "Admin: ends a pause.",
                  Done, query=one),
        Operation("POST", "/sleep", partial(hold, SLEEP, True),
                  "Admin: holds all requests, and frees the caches' memory.", Done, query=how),
        Operation("POST", "/wake_up", partial(hold, SLEEP, False), "Admin: ends a sleep.",
                  Done, query=one),
        Operation("POST", "/reset_prefix_cache", reset, "Admin: empties the prefix caches.",
                  Done, query=one),
    ]  # fmt: skip
