"""The router's settings."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from splitserve.common.base.addresses import split_address
from splitserve.common.config.settings import (
    Addresses,
    Amount,
    Count,
    ModelSettings,
    Port,
    Repeated,
    Secret,
    ServiceSettings,
    split_commas,
)
from splitserve.common.sampling.params import LogprobsMode
from splitserve.router.routing.types import Disagg, Policy

RequestLog = Literal["troubled", "all", "prompts"]
NextTurnPrefill = Literal["auto", "always", "never"]
# The files of text/tool_formats, in the order in which they are tried on a chat template.
ToolFormatName = Literal[
    "hermes",
    "mistral",
    "llama3",
    "qwen3_coder",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "glm47",
    "glm45",
    "kimi_k2",
    "minimax_m2",
    "gemma4",
    "lfm2",
    "harmony",
]

ADAPTER_NAME = re.compile(r"[!-<>-~]{1,256}")
ADAPTER_NAME_RULE = "1 to 256 ASCII characters, without spaces or ="
DNS_SCHEME = "dns:///"
_DNS_ENTRY = re.compile(rf"{DNS_SCHEME}([\w-]{{1,63}}\.)*[\w-]{{1,63}}\.?:\d+", re.ASCII)
_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", re.ASCII)


def _check_entries(entries: tuple[str, ...]) -> tuple[str, ...]:
    for entry in entries:
        if "//" in entry and not _DNS_ENTRY.fullmatch(entry):
            raise ValueError(f"{entry} is neither host:port nor {DNS_SCHEME}name:port")
        if not 0 < split_address(entry)[1] < 2**16:
            raise ValueError(f"the port of {entry} is not from 1 to 65535")
    return entries


Workers = Annotated[Addresses, AfterValidator(_check_entries)]


def _split_origins(value: object) -> object:
    """vLLM's flag takes a JSON list."""
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return json.loads(str(value)) if is_json else split_commas(value)


def _check_origin(origin: str) -> str:
    """As a browser sends it, or it would never match."""
    origin = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ValueError(f"{origin} is neither * nor an origin such as https://example.com:8443")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


Origins = Annotated[
    tuple[Annotated[str, AfterValidator(_check_origin)], ...], BeforeValidator(_split_origins)
]


def _check_media_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+(:\d{1,5})?", host):
        raise ValueError(f"{host} is not a host such as images.example.com or 10.0.0.5:9000")
    return host.lower()


MediaHosts = Annotated[
    tuple[Annotated[str, AfterValidator(_check_media_host)], ...], BeforeValidator(split_commas)
]


def _check_adapter(pair: str) -> str:
    name, _, path = pair.partition("=")
    if not (path and ADAPTER_NAME.fullmatch(name)):
        raise ValueError(f"it must be NAME=PATH, with a name of {ADAPTER_NAME_RULE}")
    return pair


class ServingSettings(ModelSettings):
    served_model_name: str | None = None
    """The name that clients use. Default: MODEL."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the checkpoint's chat template."""
    lora: Annotated[tuple[Annotated[str, AfterValidator(_check_adapter)], ...], Repeated] = ()
    """NAME=PATH of a LoRA adapter, in a folder or on the hub. Clients give NAME as the model.
    Repeatable."""
    language_model_only: bool = False
    """Leaves out the vision tower, and takes no images."""
    media_hosts: MediaHosts = ()
    """The hosts that images may be fetched from, as HOST or HOST:PORT, separated by commas.
    Default: none, so images must be inline."""
    logprobs_mode: LogprobsMode | None = None
    """For requests that name none: raw_logprobs, the default, are the model's own, and
    processed_logprobs are of the distribution that was sampled."""
    disagg: Disagg = "auto"
    """When a prefill worker computes the prompt. auto: unless decode has nearly all of it, or
    would be done before its turn came."""
    router_policy: Policy = "kv"
    """How workers are chosen. kv weighs their caches against their load."""
    tool_format: Literal["auto", ToolFormatName] = "auto"
    """How the model writes tool calls. auto follows the chat template."""
    failover_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 60
    """Seconds that a request waits for a decode worker, once none is left to go on with it."""
    max_failovers: Annotated[int, Field(ge=0)] = 3
    """How many decode workers a request may lose and still go on."""
    first_token_limit: Amount | None = None
    """Seconds within which first tokens should come. With this or --gap-limit, the router works out
    how many workers the load needs."""
    gap_limit: Amount | None = None
    """The same for the gaps between tokens. Long prompts then wait for a prefill worker, however
    long its queue, and do not hold up a decode worker's streams."""
    switch_roles: Literal["auto", "always", "never"] = "auto"
    """Whether it switches workers' roles to meet those limits. auto: unless DNS lists them."""

    @model_validator(mode="after")
    def _has_goals_to_switch_by(self) -> Self:
        if self.switch_roles == "always" and (not self.has_goals or self.disagg == "never"):
            raise ValueError(
                "--switch-roles always needs --first-token-limit or --gap-limit, and handoffs."
            )
        return self

    @property
    def has_goals(self) -> bool:
        return bool(self.first_token_limit or self.gap_limit)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


class FleetSettings(ServingSettings):
    """One model and its workers."""

    encode_workers: Workers = ()
    """host:port of each encoder of images, or dns:///name:port, separated by commas."""
    prefill_workers: Workers = ()
    """host:port of each prefill worker, or dns:///name:port, separated by commas."""
    decode_workers: Annotated[Workers, Field(min_length=1)]
    """host:port of each decode worker, or dns:///name:port, separated by commas."""

    @model_validator(mode="after")
    def _has_someone_to_hand_off_to(self) -> Self:
        if self.disagg == "always" and not self.prefill_workers:
            raise ValueError("--disagg always needs a prefill worker. Add --prefill-workers.")
        return self

    @property
    def is_split(self) -> bool:
        return bool(self.prefill_workers) and self.disagg != "never"

    @property
    def switches_roles(self) -> bool:
        entries = self.prefill_workers + self.decode_workers
        is_fixed = self.is_split and not any(entry.startswith(DNS_SCHEME) for entry in entries)
        return self.switch_roles == "always" or (self.switch_roles == "auto" and is_fixed)


class FrontendSettings(ServiceSettings, ServingSettings):
    http_port: Port = 8000
    """The HTTP port. 0 picks a free one."""
    max_requests: Count = 16384
    """The most requests that the router has open at once. Beyond that, clients get 429."""
    next_turn_prefill: NextTurnPrefill = "auto"
    """After which replies idle workers compute the start of the chat's next prompt. auto: after
    tool calls, and in chats that have had a reply before."""
    log_requests: RequestLog = "troubled"
    """Which requests get a log line: those that failed or moved, all, or all with their prompts."""
    api_key: Secret = None
    """A key that clients must send as a bearer token."""
    tenants: Path | None = None
    """A TOML file with each tenant's keys, weight and limits. It is read again when it changes."""
    admin_key: Secret = None
    """The same for the admin routes. Without it they work only on loopback."""
    allowed_origins: Origins = ()
    """The origins of the web pages that may call the HTTP APIs, separated by commas, or * for
    any. Default: none."""
    response_store: Secret = None
    """The URL of a Redis or Valkey server, through which routers share stored responses.
    Default: each keeps its own in memory."""
    response_store_gb: Annotated[float, Field(ge=0, le=2**20)] = 0.25
    """The memory for those that a router keeps itself, in GiB. 0 stores none."""
    response_store_seconds: Annotated[int, Field(ge=1, lt=2**31)] = 86_400
    """How long a stored response is kept."""
    tls_cert: Path | None = None
    """A certificate chain, with which HTTP and gRPC serve clients over TLS."""
    tls_key: Path | None = None
    """Its private key."""

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        self._require_together("tls_cert", "tls_key")
        return self


class RouterSettings(FrontendSettings, FleetSettings):
    more_models: Path | None = None
    """A TOML file with a [[models]] table for each further model and its workers."""
