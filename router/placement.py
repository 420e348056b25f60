"""Sends a prepared request to the workers chosen for it, and to others if those refuse it."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from splitserve.common.errors import OverloadedError, RequestError, UnavailableError
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.order import Order
from splitserve.router.routing.dispatcher import Member, Ticket
from splitserve.router.routing.facts import Choice, Disagg, Job
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.workers import RemoteWorker

if TYPE_CHECKING:
    from splitserve.router.fleet import Fleet

# Workers that look full come last, so after this many refusals the rest would refuse too.
_MOST_ATTEMPTS = 4
# More, and a request that kills workers could take down the fleet.
_MOST_LOSSES = 2


async def place(order: Order, fleet: "Fleet") -> AsyncGenerator[DecodeResponse, None]:
    """Ends with a finish reason or raises. Once a token has come, the request stays where it is."""
    failures: dict[Member, RequestError] = {}
    while True:
        ticket, worker = _dispatch(order, fleet, failures)
        call = _decode_request(order, ticket.choice, fleet.dispatcher.rules.disagg)
        seconds = None if order.deadline is None else order.deadline - time.monotonic()
        try:
            async with aclosing(worker.decode(call, seconds)) as stream:
                async for decoded in stream:
                    ticket.advance(decoded.token_ids, time.monotonic())
                    yield decoded
                    if decoded.finish_reason:
                        return
            raise UnavailableError(f"lost {worker.info.id}: its stream ended early")
        except (OverloadedError, UnavailableError) as error:
            failure = failures[ticket.decode] = error
        finally:
            ticket.close(time.monotonic())
        if isinstance(failure, OverloadedError):
            ticket.decode.report_full()
        losses = sum(isinstance(earlier, UnavailableError) for earlier in failures.values())
        if ticket.has_begun or len(failures) == _MOST_ATTEMPTS or losses == _MOST_LOSSES:
            raise failure


def _dispatch(
    order: Order, fleet: "Fleet", failures: dict[Member, RequestError]
) -> tuple[Ticket, RemoteWorker]:
    roster = fleet.roster
    blocks = BlockHashes(order.prompt, roster.fingerprint, order.cache_salt)
    job = Job(len(order.prompt), None if order.open_ended else order.params.max_tokens)
    members = [member for member in roster.replicas if member not in failures]
    if ticket := fleet.dispatcher.dispatch(job, blocks, members, time.monotonic()):
        return ticket, roster.replicas[ticket.decode]
    if failures:
        # If any worker was merely full, the client should come back.
        raise max(failures.values(), key=lambda error: isinstance(error, OverloadedError))
    raise fleet.unavailable()


def _decode_request(order: Order, choice: Choice, disagg: Disagg) -> DecodeRequest:
    call = order.message()
    # The default is all that fits, and this worker may have less room than the roomiest.
    room = choice.decode.profile.max_length - len(order.prompt)
    call.sampling.max_tokens = min(order.params.max_tokens, room)
    if choice.prefill is not None:
        call.prefill.address, call.prefill.always = choice.prefill.name, disagg == "always"
    if choice.lender is not None:
        call.lender.address, call.lender.tokens = choice.lender.name, choice.lender.hit.usable
    return call
