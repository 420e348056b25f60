"""What Dynamo's runtime asks of an engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

import grpc
from dynamo.common.backend import EngineConfig, LLMEngine, LlmRegistration, Worker, WorkerConfig
from dynamo.common.backend.health_check import build_health_check_payload
from dynamo.common.backend.publisher import ComponentSnapshot, ZmqSource
from dynamo.common.constants import DisaggregationMode
from dynamo.common.utils.token_ids import token_ids_to_list
from dynamo.llm.exceptions import EngineShutdown, InvalidArgument

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import InvalidRequestError, StartupError, UnavailableError
from splitserve.common.base.tasks import alongside
from splitserve.common.worker.publisher import endpoint_in
from splitserve.dynamo.messages import Json
from splitserve.dynamo.relay import Relay, Replica
from splitserve.dynamo.settings import DynamoSettings
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.text.served_model import ServedModel

_REPORT_SECONDS = 1
_POLL_SECONDS = 0.05


async def serve(settings: DynamoSettings, model: ServedModel, replicas: list[Replica]) -> None:
    """Until Dynamo has drained it. The settings' model is a folder."""
    backend = _Backend(settings, model, replicas)
    config = WorkerConfig(
        namespace=settings.namespace,
        component="prefill" if settings.role == "prefill" else "backend",
        model_name=settings.model,
        served_model_name=model.name,
        discovery_backend=settings.discovery_backend,
        disaggregation_mode=DisaggregationMode[settings.role.upper()],
        custom_jinja_template=settings.chat_template and str(settings.chat_template.resolve()),
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
    )
    async with alongside(backend.report_load()):
        try:
            await Worker(backend, config).run()
        except BUGS:
            raise
        except Exception as error:  # its bindings raise bare ones
            raise StartupError(
                f"Dynamo's runtime has stopped ({error}). Check --discovery-backend, and the "
                "DYN_* variables."
            ) from None


class _Backend(LLMEngine):  # type: ignore[misc]
    def __init__(
        self, settings: DynamoSettings, model: ServedModel, replicas: list[Replica]
    ) -> None:
        self._settings = settings
        self._name = model.name
        self._replicas = replicas
        self._relay = Relay(model, replicas, settings.role == "prefill")
        self._publisher: Any = None
        self._open_requests = 0

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> NoReturn:
        raise TypeError("`splitserve dynamo` builds it")

    async def start(self, worker_id: int) -> Any:
        settings, info = self._settings, self._replicas[0].info
        registration = LlmRegistration(
            context_length=min(info.model.max_model_len, info.model.pool_tokens),
            kv_cache_block_size=info.layout.block_size,
            total_kv_blocks=info.blocks_total,
            max_num_seqs=info.max_running,
            max_num_batched_tokens=info.max_batch_tokens,
            data_parallel_size=len(self._replicas),
        )
        return EngineConfig(settings.model, self._name, llm=registration)

    async def generate(self, request: Json, context: Any) -> AsyncGenerator[Json, None]:
        tokens, stopped = token_ids_to_list(request["token_ids"]), context.async_killed_or_stopped()
        chunks = self._relay.generate(request, tokens, context.id(), stopped)
        self._open_requests += 1
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except InvalidRequestError as error:
            raise InvalidArgument(str(error)) from None
        except UnavailableError as error:
            raise EngineShutdown(str(error)) from None  # which Dynamo may migrate
        finally:
            self._open_requests -= 1
            stopped.cancel()

    async def kv_event_sources(self) -> list[Any]:
        folder = self._settings.kv_events_dir
        return [
            ZmqSource(
                endpoint_in(folder, rank) if folder else f"tcp://{replica.info.events_address}",
                dp_rank=rank,
            )
            for rank, replica in enumerate(self._replicas)
        ]

    def component_metrics_dp_ranks(self) -> list[int]:
        return list(range(len(self._replicas)))

    def attach_snapshot_publisher(self, publisher: Any) -> None:
        self._publisher = publisher

    async def health_check_payload(self) -> Any:
        return build_health_check_payload(bos_token_id=0)

    async def is_quiescent(self) -> bool:
        return not any(i.leases or i.running or i.waiting for i in await self._describe())

    async def cleanup(self) -> None:
        """Dynamo calls it soon after leaving discovery, and waits for no stream first."""
        deadline = time.monotonic() + self._settings.drain_timeout
        while self._open_requests and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._publisher = None

    async def report_load(self) -> None:
        while True:
            for info in await self._describe():
                used, total = info.blocks_held, info.blocks_total
                if self._publisher is not None:
                    load = ComponentSnapshot(used, total, used / max(1, total), info.dp_rank)
                    self._publisher.publish(info.dp_rank, load)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _describe(self) -> list[DescribeResponse]:
        """Those that answer. A worker that hangs exits, and takes this process with it."""
        answers, patience = [], self._settings.peer_timeout
        for replica in self._replicas:
            with contextlib.suppress(grpc.aio.AioRpcError):
                stub = WorkerStub(replica.channel)
                answers.append(await stub.Describe(DescribeRequest(), timeout=patience))
        return answers
