"""Serves Dynamo's requests by calling our worker, as our own router would.

Dynamo calls a prefill worker, waits for it, and hands its answer to a decode worker. So prefill
computes the prompt into its prefix cache and answers with its address, and decode then makes an
ordinary handoff, which finds the prompt there. Nothing is held in between, so a request that never
reaches decode leaks nothing, and what is evicted meanwhile is computed again.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import limits_from_proto
from splitserve.dynamo.messages import Json, chunk_of, read_request, summary
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.inference_pb2 import Route
from splitserve.protos.v1.worker_pb2 import DescribeResponse
from splitserve.router.fleet.token_feed import DecodeClient
from splitserve.router.grammar.checker import GrammarChecker
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.text.served_model import ServedModel

_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


@dataclass(frozen=True, slots=True)
class Replica:
    address: str
    channel: grpc.aio.Channel
    info: DescribeResponse  # at its start


class Relay:
    def __init__(self, model: ServedModel, replicas: Sequence[Replica], is_prefill: bool) -> None:
        self._model = model
        self._replicas = replicas
        self._is_prefill = is_prefill
        self._limits = limits_from_proto(replicas[0].info.model)
        self._grammars = GrammarChecker()
        self._clients = [DecodeClient(replica.channel) for replica in replicas]

    async def generate(
        self, given: Json, tokens: list[int], request_id: str, stopped: asyncio.Future[Any]
    ) -> AsyncGenerator[Json, None]:
        request = await self._translate(given, tokens, request_id)
        handed = (given.get("prefill_result") or {}).get("disaggregated_params") or {}
        if "address" in handed:
            request.prefill.address, request.prefill.always = handed["address"], True
        rank = self._choose_replica(given)
        replica, route, generated = self._replicas[rank], Route(), 0
        call = self._clients[rank].decode(request, worker_id=replica.info.id)
        # Not between tokens only: it may be in a queue, or in a long prompt.
        stopped.add_done_callback(lambda _: call.close())
        try:
            async for response in call:
                route = response.route if response.HasField("route") else route
                generated += len(response.token_ids)
                chunk = chunk_of(response, self._model.tokenizer)
                if response.finish_reason:
                    # By now the handoff counts all that prefill has just computed as cached.
                    cached = handed.get("cached_tokens", len(tokens) - route.computed_prompt_tokens)
                    chunk |= summary(route, len(tokens), cached, generated)
                    if self._is_prefill:
                        onward = {"address": replica.address, "cached_tokens": cached}
                        chunk["disaggregated_params"] = onward
                if response.token_ids or response.finish_reason:
                    yield chunk
        except (UnavailableError, asyncio.CancelledError):
            if not stopped.done():
                raise
            yield {"token_ids": [], "index": 0, "finish_reason": "cancelled"}
        finally:
            call.close()

    async def _translate(self, given: Json, tokens: list[int], request_id: str) -> DecodeRequest:
        request = read_request(given, tokens)
        prepared = prepare(request, self._model, self._limits)
        params, grammar = _ONE_TOKEN, None  # Dynamo discards a prefill worker's token
        if not self._is_prefill:
            params = prepared.prompts[0].params
            grammar = await prepared.checked_grammar(self._grammars)
        return DispatchRequest(
            request_id, tokens, params, 1, grammar, prepared.namespace, request.priority
        ).message()

    def _choose_replica(self, given: Json) -> int:
        """Only Dynamo's KV router names one."""
        rank: int | None = (given.get("routing") or {}).get("dp_rank")
        if rank is None:
            return min(range(len(self._clients)), key=lambda at: len(self._clients[at].calls))
        if not 0 <= rank < len(self._replicas):
            raise InvalidRequestError("dp_rank", f"must be below {len(self._replicas)}")
        return rank
