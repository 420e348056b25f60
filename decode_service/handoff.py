"""Obtains a prompt's state from other workers.

A request waits until it has blocks for its prompt, so a prefill worker never computes what nobody
can take. Its first choice then has the prompt handed over, or computes it, and the others branch
off from that one.
"""

import logging

from splitserve.common.base.errors import HandoffError
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.engine.inbound import Inbound
from splitserve.common.telemetry.scope import span
from splitserve.common.transfer.pull import Pull, Puller
from splitserve.common.worker.prefix_sources import PrefixSources
from splitserve.decode_service.route import RouteRecorder
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.inference_pb2 import Route
from splitserve.protos.v1.prefill_pb2 import Open

logger = logging.getLogger(__name__)

_HIGHEST_PRIORITY = -(2**31)
_TRACED = "prefill_worker", "transport", "transferred_bytes"


async def obtain_prompt(
    puller: Puller,
    prefixes: PrefixSources,
    handle: RequestHandle,
    request: DecodeRequest,
    recorder: RouteRecorder,
) -> None:
    """For the first choice. The engine computes whatever no other worker supplies."""
    first, route, prefill = handle.choices[0], recorder.route, request.prefill
    inbound = await handle.admitted(first)
    recorder.mark_admitted()
    if grammar := handle.request.grammar:
        grammar.compile_ahead()
    await borrow_prefix(prefixes, handle, request, first)
    addresses = [address for address in (prefill.address, prefill.spare_address) if address]
    while inbound and inbound.is_handoff:
        address = addresses.pop(0)
        try:
            with span("decode.handoff") as handoff:
                handoff.set({"splitserve.prefill_address": address})
                await _hand_off(puller, inbound, request, address, route)
                handoff.set({f"splitserve.{name}": getattr(route, name) for name in _TRACED})
        except HandoffError as error:
            puller.totals.handoff_failures += 1
            logger.warning(
                "Prefilling %r %s, as the handoff from %r failed after %d bytes: %s",
                request.request_id,
                f"on {addresses[0]!r}" if addresses else "here",
                address,
                route.transferred_bytes,
                error,
            )
            recorder.mark_handoff_failed()
            inbound.abandon(retry=bool(addresses))
        inbound = await handle.admitted(first)
    recorder.mark_computing()


async def borrow_prefix(
    prefixes: PrefixSources, handle: RequestHandle, request: DecodeRequest, choice: int
) -> None:
    if (inbound := await handle.admitted(choice)) and not inbound.is_handoff:
        await prefixes.borrow(inbound, request.lender, request.request_id)


async def _hand_off(
    puller: Puller, inbound: Inbound, request: DecodeRequest, address: str, route: Route
) -> None:
    """Returns once the owner has confirmed its lease. Otherwise raises `HandoffError`."""
    length, scores_only = len(inbound.tokens), not request.sampling.max_tokens
    wants_scores = inbound.needs_scores or scores_only
    opening = Open(
        request_id=request.request_id,
        first_missing=length * scores_only,
        snapshot=inbound.wanted_snapshot,
        stable_tokens=request.stable_tokens,
        lender=request.lender,
        tenant=request.tenant,
        priority=_HIGHEST_PRIORITY if request.resumed else request.priority,
        prompt_logprobs=inbound.request.prompt_logprobs if wants_scores else None,
    )
    async with puller.open(inbound, address, opening) as pull:
        route.prefill_worker, route.prefill_dp_rank = pull.lease.owner_id, pull.lease.dp_rank
        if scores_only:
            await pull.remaining_scores()
        else:
            await _receive(inbound, pull, route)
    if scores_only:
        inbound.complete_scoring()
    else:
        inbound.complete(length, pull.exact)


async def _receive(inbound: Inbound, pull: Pull, route: Route) -> None:
    length = len(inbound.tokens)
    while pull.position < length:
        pull.start(pages := await pull.next_pages(up_to=length), end=length)
        route.transferred_bytes = pull.total_bytes
    route.transport = pull.transport
    route.timings.prefill_queue_ms, route.timings.compute_ms = pages.queue_ms, pages.compute_ms
    # The logits came in the message, so the first token need not wait for the reads.
    with span("decode.draw"):
        await inbound.deliver_logits(pages.logits, pages.cached_tokens, pages.borrowed_tokens)
    await pull.finish()
    route.transport = pull.transport  # it may have fallen back
    route.timings.transfer_ms = 1000 * pull.seconds
