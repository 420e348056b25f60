"""Every setting, declared once. The command line derives its flags and variables from these."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

ENV_PREFIX = "SPLITSERVE_"

Role = Literal["prefill", "decode"]
Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
BlockSize = Annotated[int, Field(ge=1, le=1024)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


Addresses = Annotated[
    tuple[Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")], ...], BeforeValidator(_split_commas)
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ModelSettings(Settings):
    model: str
    """A Hugging Face hub id, or a folder."""
    revision: str | None = None
    """The hub branch, tag or commit."""


class EngineSettings(ModelSettings):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """How weights and KV pages are stored. auto follows the checkpoint."""
    device: Literal["auto", "cpu"] = "auto"
    """Where the model runs."""
    kernels: Literal["auto", "native", "torch"] = "auto"
    """native is the C kernels. auto falls back to torch where they were not built."""
    threads: Annotated[int, Field(ge=1, le=256)] | None = None
    """Compute threads per worker. Default: the available cores, shared between the workers."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of prompt and output in a request. Default: the model's context."""
    kv_cache_gb: Amount | None = None
    """GiB of KV cache per worker. Default: from --cpu-memory-utilization."""
    cpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of free memory that the workers' KV caches may grow into."""
    block_size: BlockSize = 16
    """Tokens in a KV block."""
    max_batch_tokens: Count = 512
    """The most tokens in one step. Longer prompts are computed in chunks."""
    max_running: Count = 128
    """The most requests that a worker runs at once."""
    max_queue: Annotated[int, Field(ge=0)] = 1024
    """The most requests that a worker accepts beyond --max-running."""


class ServiceSettings(Settings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    grpc_port: Port = 50051
    """The gRPC port. 0 picks a free one."""
    peer_timeout: Annotated[Amount, Field(ge=2)] = 10
    """Seconds of silence after which another service counts as gone."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""


class WorkerSettings(ServiceSettings, EngineSettings):
    transport: Literal["auto", "nixl", "grpc"] = "auto"
    """What carries KV blocks. auto is NIXL where it is installed, and gRPC elsewhere."""
    step_timeout: Amount = 300
    """Seconds after which a step counts as hung, and the worker exits."""


class FrontendSettings(ServiceSettings, ModelSettings):
    http_port: Port = 8000
    """The HTTP port. 0 picks a free one."""
    served_model_name: str | None = None
    """The name that clients use. Default: MODEL."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the checkpoint's chat template."""
    disagg: Literal["auto", "always", "never"] = "auto"
    """When a prefill worker computes the prompt. auto: unless decode has nearly all of it."""


class RouterSettings(FrontendSettings):
    prefill_workers: Addresses = ()
    """host:port of each prefill worker, separated by commas."""
    decode_workers: Annotated[Addresses, Field(min_length=1)]
    """host:port of each decode worker, separated by commas."""

    @model_validator(mode="after")
    def _has_someone_to_hand_off_to(self) -> Self:
        if self.disagg == "always" and not self.prefill_workers:
            raise ValueError("--disagg always needs a prefill worker. Add --prefill-workers.")
        return self


class StackSettings(FrontendSettings, WorkerSettings):
    prefill: Annotated[int, Field(ge=0, le=64)] = 1
    """Prefill workers. 0 serves aggregated."""
    decode: Annotated[int, Field(ge=1, le=64)] = 1
    """Decode workers."""
    prefill_block_size: BlockSize | None = None
    """--block-size for the prefill workers alone."""
    decode_block_size: BlockSize | None = None
    """--block-size for the decode workers alone."""

    @model_validator(mode="after")
    def _has_someone_to_hand_off_to(self) -> Self:
        if self.disagg == "always" and not self.prefill:
            raise ValueError("--disagg always needs a prefill worker. Use --prefill 1 or more.")
        return self
