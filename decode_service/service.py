"""The decode service."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from splitserve.common.base.tasks import alongside
from splitserve.common.engine.gate import Gate
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.rpc.status import ACCEPTED, Context, errors_as_status
from splitserve.common.telemetry.scope import serving
from splitserve.common.transfer.pull import Puller
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.prefix_sources import PrefixSources
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.feed import BATCH_BYTES, Feeds, Messages
from splitserve.decode_service.handoff import borrow_prefix, obtain_prompt
from splitserve.decode_service.reply import reply_messages
from splitserve.decode_service.request import read_decode_request
from splitserve.decode_service.route import RouteRecorder
from splitserve.decode_service.transcripts import Transcripts
from splitserve.protos.v1.decode_pb2 import (
    DecodeRequest,
    SteerRequest,
    SteerResponse,
    TranscriptRequest,
    TranscriptResponse,
)
from splitserve.protos.v1.decode_pb2_grpc import DecodeServicer
from splitserve.protos.v1.inference_pb2 import Route


@dataclass(frozen=True)
class DecodeService(DecodeServicer):
    _loop: EngineLoop
    _gate: Gate
    _residency: Residency
    _puller: Puller
    _prefixes: PrefixSources
    _lifecycle: Lifecycle
    _here: Route  # names this replica
    _handles: dict[str, RequestHandle] = field(default_factory=dict)  # by call_id
    _feeds: Feeds = field(default_factory=Feeds)
    _transcripts: Transcripts = field(default_factory=Transcripts)

    @classmethod
    def of(cls, worker: Worker) -> Self:
        here = Route(decode_worker=worker.id, decode_dp_rank=worker.dp_rank)
        parts = worker.residency, worker.puller, worker.prefixes, worker.lifecycle
        return cls(worker.loop, worker.orders.gate, *parts, here)

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            with self._feeds.outlet(request) as outlet:
                # Before any work, so a router can tell which workers a request may have killed.
                await context.send_initial_metadata([ACCEPTED])
                async with self.decoding(request, outlet.wake) as messages:
                    with self._transcripts.recording(request) as record:
                        await outlet.send(messages, record)

    async def Feed(self, requests: object, context: Context) -> None:  # type: ignore[override]
        with self._lifecycle.generating(lambda: None):  # it may hold a reply's last tokens
            await self._feeds.serve(context)

    async def Transcript(
        self, request: TranscriptRequest, context: Context
    ) -> AsyncIterator[TranscriptResponse]:
        part, size = TranscriptResponse(), 0
        for message in self._transcripts.read(request.reply_key):
            part.messages.append(message)
            if (size := size + len(message)) >= BATCH_BYTES:
                yield part
                part, size = TranscriptResponse(), 0
        yield part

    async def Steer(self, request: SteerRequest, context: Context) -> SteerResponse:
        self.steer(request)
        return SteerResponse()

    @asynccontextmanager
    async def decoding(
        self, request: DecodeRequest, wake: Callable[[], None]
    ) -> AsyncIterator[Messages]:
        """Runs it while the block lasts. Calls `wake` when there may be more messages."""
        async with self._gate.passing(request.resumed), AsyncExitStack() as stack:
            stack.enter_context(serving(request.request_id, request.trace))
            recorder = RouteRecorder(self._here, len(request.prompt_token_ids))
            recorder.route.weight_version = self._loop.info.identity.version
            stack.callback(recorder.close)
            stack.enter_context(self._lifecycle.generating(wake))
            holding = self._residency.holding(read_decode_request(request, self._loop.info))
            placed = self._prefixes.expecting(await stack.enter_async_context(holding))
            handle = stack.enter_context(self._loop.submit(placed, wake))
            stack.enter_context(self._prefixes.keeping(handle))
            # In tasks of their own, so that a slow reader never holds up a transfer or a timing.
            work = [
                obtain_prompt(self._puller, self._prefixes, handle, request, recorder),
                recorder.time_first_token(handle),
                self._prefixes.keep_prompt(handle),
            ]
            if placed.remote.lendable:
                others = handle.choices[1:]
                work += [borrow_prefix(self._prefixes, handle, request, one) for one in others]
            if request.call_id:
                self._handles[request.call_id] = handle
            try:
                async with alongside(*work):
                    yield reply_messages(handle, recorder, self._lifecycle, wake)
            finally:
                self._handles.pop(request.call_id, None)

    def steer(self, request: SteerRequest) -> None:
        if handle := self._handles.get(request.call_id):
            for choice in request.dismissed:
                handle.cancel(choice)
            if request.pause:
                handle.pause()
