"""Derives each process's settings from the stack's."""

from typing import Any, TypeVar

from splitserve.common.base.resources import share_cores
from splitserve.common.config.settings import ProcessRole, Role, Settings, WorkerSettings
from splitserve.router.core.settings import RouterSettings
from splitserve.supervisor.settings import StackSettings

S = TypeVar("S", bound=Settings)


def plan_workers(
    stack: StackSettings, folder: str, cores: int
) -> list[tuple[ProcessRole, WorkerSettings]]:
    """Prefill workers, decode workers, and then encoders."""
    # Prefill comes first, for the spare cores: it is bound by arithmetic, and decode by memory.
    roles: list[Role] = ["prefill" for _ in range(stack.prefill)]
    roles += ["decode" for _ in range(stack.decode)]
    stack = stack.with_adapter_slots(stack.lora)
    ranks = [stack.side(role).topology.size for role in roles]
    has_peers = len(roles) + stack.encode > 1 or stack.side("decode").dp > 1
    layouts: list[tuple[ProcessRole, dict[str, object]]] = [(r, stack.overrides(r)) for r in roles]
    layouts += [("encode", {"tp": 1, "pp": 1, "dp": 1, "ep": False})] * stack.encode
    shares, plans = share_cores(cores, ranks + [1] * stack.encode), []
    for (role, layout), threads in zip(layouts, shares, strict=True):
        worker = _derive(
            WorkerSettings,
            stack,
            folder,
            host="127.0.0.1",
            grpc_port=0,
            threads=stack.threads or min(threads, 256),
            cpu_memory_utilization=stack.cpu_memory_utilization / len(roles),
            transport=stack.transport if has_peers else "grpc",
            **layout,
        )
        plans.append((role, worker))
    return plans


def plan_router(stack: StackSettings, folder: str, addresses: list[str]) -> RouterSettings:
    """Takes the workers' addresses in the order of `plan_workers`."""
    return _derive(
        RouterSettings,
        stack,
        folder,
        served_model_name=stack.name,
        prefill_workers=addresses[: stack.prefill],
        decode_workers=addresses[stack.prefill : stack.prefill + stack.decode],
        encode_workers=addresses[stack.prefill + stack.decode :],
    )


def _derive(schema: type[S], stack: StackSettings, folder: str, **changes: Any) -> S:
    # The folder and not the hub id, so that every process gets the same commit.
    inherited = stack.model_dump(include=set(schema.model_fields))
    return schema.model_validate(inherited | {"model": folder, "revision": None} | changes)
