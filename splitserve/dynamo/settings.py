"""The settings of `splitserve dynamo`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from splitserve.common.base.addresses import is_wildcard
from splitserve.common.config.settings import Port, Role, WorkerSettings


class DynamoSettings(WorkerSettings):
    grpc_port: Port = 0
    """The worker's gRPC port. 0 picks a free one."""
    role: Literal["aggregated", "prefill", "decode"] = "aggregated"
    """The worker's part under Dynamo."""
    served_model_name: str | None = None
    """The name that clients use. Default: MODEL."""
    chat_template: Path | None = None
    """A Jinja file for Dynamo to use in place of the checkpoint's chat template."""
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9_-]+$")] = "dynamo"
    """Dynamo's namespace. Each model needs its own."""
    discovery_backend: Literal["etcd", "file", "kubernetes"] = "etcd"
    """How Dynamo's processes find each other. Give the frontend the same."""
    tool_call_parser: str | None = None
    """Dynamo's name for the model's format of tool calls, such as hermes."""
    reasoning_parser: str | None = None
    """Dynamo's name for the model's format of reasoning, such as qwen3."""

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if is_wildcard(self.host):
            raise ValueError(
                "Dynamo passes --host on to other machines. Use this machine's own address."
            )
        if self.spreads_replicas and (self.kv_events_port is None or self.kv_events_dir):
            raise ValueError(
                "Dynamo can read the KV events of replicas on other nodes only over the network, "
                "in the clear. Add --kv-events-port, and give no --kv-events-dir."
            )
        return self

    @property
    def spreads_replicas(self) -> bool:
        return self.nnodes > 1 and self.dp > 1

    @property
    def worker_role(self) -> Role:
        return "prefill" if self.role == "prefill" else "decode"

    @property
    def worker(self) -> WorkerSettings:
        return WorkerSettings(**self.model_dump(include=set(WorkerSettings.model_fields)))
