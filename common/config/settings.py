"""Settings are declared once. The command line derives its flags and variables from them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from splitserve.common.base.addresses import is_wildcard, split_address
from splitserve.common.spec.topology import Topology

ENV_PREFIX = "SPLITSERVE_"
MAX_PROFILE_STEPS = 32
ADAPTER_SLOTS = 8

Role = Literal["prefill", "decode"]
ProcessRole = Literal[Role, "encode"]
Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
BlockSize = Annotated[int, Field(ge=1, le=1024)]
Degree = Annotated[int, Field(ge=1, le=256)]
WeightDtype = Literal["auto", "float32", "bfloat16", "float16"]
KvDtype = Literal[WeightDtype, "fp8", "fp8_e4m3", "fp8_e5m2", "int8"]
Address = Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return ENV_PREFIX + setting.upper()


def clean_secret(value: str | None) -> str | None:
    """Secrets that come from files tend to end in a newline."""
    if value is not None and not re.fullmatch(r"[!-~]+", value := value.strip()):
        raise ValueError("it must be printable ASCII, without spaces")
    return value


Secret = Annotated[str | None, AfterValidator(clean_secret), Field(repr=False)]


def split_commas(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


# Marks a tuple whose flag is given once for each of its values.
Repeated = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

_PROPOSER = r"^(ngram|mtp|(draft|eagle3):.+)$"


def _check_proposer(value: str) -> str:
    if not re.fullmatch(_PROPOSER, value):
        raise ValueError("it must be ngram, mtp, draft:MODEL or eagle3:MODEL")
    return value


def _check_collector(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@]+:\d{1,5}/?", value):
        raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
    return value


# The chart's schema takes the pattern from here.
Proposer = Annotated[
    str, AfterValidator(_check_proposer), Field(json_schema_extra={"pattern": _PROPOSER})
]
Addresses = Annotated[tuple[Address, ...], BeforeValidator(split_commas)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @classmethod
    def secret_names(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if not field.repr}

    def _require_together(self, *names: str) -> None:
        missing = [flag_name(name) for name in names if getattr(self, name) is None]
        given = [flag for flag in map(flag_name, names) if flag not in missing]
        if given and missing:
            raise ValueError(f"{given[0]} needs {' and '.join(missing)} too.")


class ModelSettings(Settings):
    model: str
    """A hub id, a folder, a GGUF file, REPO:Q4_K_M, or a folder at s3:// or gs://."""
    revision: str | None = None
    """The hub branch, tag or commit."""


class LayoutSettings(ModelSettings):
    dtype: WeightDtype = "auto"
    """How weights are stored. auto follows the checkpoint."""
    kv_dtype: KvDtype = "auto"
    """How KV pages are stored. auto follows --dtype, and fp8 is fp8_e4m3."""
    block_size: BlockSize = 16
    """Tokens in a KV block."""
    tp: Degree = 1
    """Tensor parallelism: the ranks that share each layer."""
    pp: Degree = 1
    """Pipeline parallelism: the stages that the layers are dealt to."""

    dp: Degree = 1
    """Data parallelism: replicas of those ranks, each with its own requests and cache."""
    ep: bool = False
    """Expert parallelism: deals the experts out to the --dp replicas."""

    @property
    def topology(self) -> Topology:
        return Topology(self.tp, self.pp, self.dp, self.ep)


class SideSettings(LayoutSettings):
    prefill_tp: Degree | None = None
    """--tp for prefill alone."""
    prefill_pp: Degree | None = None
    """--pp for prefill alone."""
    prefill_dp: Degree | None = None
    """--dp for prefill alone."""
    prefill_block_size: BlockSize | None = None
    """--block-size for prefill alone."""
    prefill_kv_dtype: KvDtype | None = None
    """--kv-dtype for prefill alone."""
    decode_tp: Degree | None = None
    """--tp for decode alone."""
    decode_pp: Degree | None = None
    """--pp for decode alone."""
    decode_dp: Degree | None = None
    """--dp for decode alone."""
    decode_block_size: BlockSize | None = None
    """--block-size for decode alone."""
    decode_kv_dtype: KvDtype | None = None
    """--kv-dtype for decode alone."""

    def overrides(self, role: Role) -> dict[str, object]:
        given = {
            name: getattr(self, f"{role}_{name}", None) for name in LayoutSettings.model_fields
        }
        # --ep is for the sides that have replicas. If neither has, it stays on and is refused.
        replicas = {"prefill": self.prefill_dp or self.dp, "decode": self.decode_dp or self.dp}
        if replicas[role] == 1 < max(replicas.values()):
            given["ep"] = False
        return {name: value for name, value in given.items() if value is not None}

    def side(self, role: Role) -> LayoutSettings:
        return self.model_copy(update=self.overrides(role))

    def flag(self, role: Role, name: str) -> str:
        """The one that a side's setting came from, or else the one to set it with."""
        shared = name in self.model_fields_set and name not in self.overrides(role)
        return flag_name(name if shared or name == "ep" else f"{role}_{name}")


class EngineSettings(LayoutSettings):
    quantize: Literal["none", "int4", "int8", "fp8"] = "none"
    """Quantises, as they load, the matrices that the checkpoint has in floats."""
    load_format: Literal["auto", "random"] = "auto"
    """random makes the weights up, to measure speed from a config alone."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs. auto is CUDA where there is a GPU."""
    first_gpu: Annotated[int, Field(ge=0)] = 0
    """The GPU of a node's first rank. The others take the next ones."""
    kernels: Literal["auto", "native", "triton", "torch"] = "auto"
    """auto: on a GPU triton, with any faster prefill attention installed; on a CPU native."""
    deterministic: bool = False
    """Batch-invariant kernels and sums on a GPU, as a CPU always has."""
    no_cuda_graphs: bool = False
    """Launches every kernel from Python."""
    pad_steps: bool = False
    """Pads steps to the size buckets of CUDA graphs, even where there are none."""
    overlap_steps: Literal["auto", "on", "off"] = "auto"
    """Schedules a step while the one before it runs. auto: on a GPU, where it can."""
    threads: Annotated[int, Field(ge=1, le=256)] | None = None
    """Compute threads per worker and node. Default: the cores, shared between the workers."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of prompt and output in a request. Default: the model's context."""
    kv_cache_gb: Amount | None = None
    """GiB of KV cache per worker. Default: from the device's memory utilization."""
    state_cache_gb: Amount | None = None
    """GiB per worker for recurrent states and their snapshots. Default: up to half of the cache."""
    host_cache_gb: Amount | None = None
    """GiB of host memory per worker for what the cache evicts, and for paused requests."""
    disk_cache: Path | None = None
    """A folder for cached prefixes, which outlive the worker and which other workers can share."""
    disk_cache_gb: Amount = 16
    """GiB that the files in it may take, with those of other workers."""
    language_model_only: bool = False
    """Leaves out the vision tower, and takes no images."""
    image_cache_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.5
    """GiB of host memory per replica or encoder for the features of recent images."""
    cpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of free memory that the workers' KV caches may grow into."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of each GPU's memory for weights, steps and cache together."""
    max_batch_tokens: Count | None = None
    """The most tokens in one step. Longer prompts are computed in chunks. Default: 512 on a CPU,
    and up to 8192 on a GPU, by its memory."""
    max_running: Count | None = None
    """The most requests that a worker runs at once. Default: 128 on a CPU, and up to 512 on a
    GPU, by its memory."""
    max_queue: Annotated[int, Field(ge=0)] = 1024
    """The most requests that a worker accepts beyond --max-running."""
    step_timeout: Amount = 300
    """Seconds after which a step counts as hung, and the worker exits."""
    speculate: Proposer | None = None
    """Speculative decoding: ngram, mtp, draft:MODEL or eagle3:MODEL. The output is unchanged."""
    speculate_tokens: Annotated[int, Field(ge=1, le=32)] = 8
    """The most tokens to draft for a request in one step."""
    speculate_always: bool = False
    """Drafts that many at every step, and not only as many as pay."""
    enable_return_routed_experts: bool = False
    """Records which experts each token is routed to, for requests that ask."""
    max_loras: Annotated[int, Field(ge=0, le=256)] | None = None
    """The most LoRA adapters that a replica holds at once. Default: 8, but on a GPU 0 unless this
    command has --lora."""
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The largest rank of an adapter. Each costs the time and the memory of this rank."""
    lora_target_modules: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()
    """The only layers that adapters may change, such as q_proj,v_proj,experts. Default: all."""

    @model_validator(mode="after")
    def _disk_cache_has_a_folder(self) -> Self:
        default = EngineSettings.model_fields["disk_cache_gb"].default
        if self.disk_cache is None and self.disk_cache_gb != default:
            raise ValueError("--disk-cache-gb needs --disk-cache too.")
        return self

    def with_adapter_slots(self, is_wanted: object) -> Self:
        is_unset = is_wanted and self.max_loras is None
        return self.model_copy(update={"max_loras": ADAPTER_SLOTS}) if is_unset else self

    @property
    def wants_cpu(self) -> bool:
        return self.device == "cpu" or (self.device, self.kernels) == ("auto", "native")


class ServiceCredentials(Settings):
    service_token: Secret = None
    """A secret that every gRPC call between the services must carry. `up` makes one if it is given
    neither this nor mutual TLS."""
    service_tls_cert: Path | None = None
    """This service's certificate, for mutual TLS between the services."""
    service_tls_key: Path | None = None
    """Its private key."""
    service_tls_ca: Path | None = None
    """The authority that the other services' certificates must come from."""

    @model_validator(mode="after")
    def _service_tls_is_whole(self) -> Self:
        self._require_together("service_tls_cert", "service_tls_key", "service_tls_ca")
        return self


class ServiceSettings(ServiceCredentials):
    host: str = "127.0.0.1"
    """The address to listen on."""
    grpc_port: Port = 50051
    """The gRPC port. 0 picks a free one."""
    peer_timeout: Annotated[Amount, Field(ge=2)] = 10
    """Seconds of silence after which another service counts as gone."""
    drain_timeout: Amount = 60
    """Seconds that a service has, after SIGTERM, to finish or hand over its requests."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["text", "json"] = "text"
    """json writes one object per line."""
    otlp_endpoint: Annotated[str, AfterValidator(_check_collector)] | None = None
    """Sends traces to this OTLP/gRPC collector, such as http://localhost:4317."""


class WorkerOptions(ServiceSettings, EngineSettings):
    transport: Literal["auto", "nixl", "ucx", "grpc"] = "auto"
    """What carries KV blocks. auto is NIXL where it is installed, and gRPC elsewhere."""
    verify_transfers: bool = False
    """Checks every transferred page against its owner's checksum."""
    profile_dir: Path | None = None
    """Profiles the first steps of each phase into this folder."""
    profile_steps: Annotated[int, Field(ge=1, le=MAX_PROFILE_STEPS)] = 3
    """How many steps of each phase to profile."""


class WorkerSettings(WorkerOptions):
    kv_events_port: Port | None = None
    """Publishes KV events for llm-d or Dynamo, with the tokens of unsalted prompts, to anyone who
    reaches this port. Replica n adds n to it. 0 picks a free one."""
    kv_events_dir: Path | None = None
    """Publishes them, salted prompts too, on a Unix socket for each replica in a private folder."""
    kv_events_topic: str | None = None
    """The topic of those events. Default: kv@HOST@MODEL, as llm-d expects."""
    metrics_port: Port | None = None
    """Serves Prometheus metrics on this port. 0 picks a free one."""
    served_model_name: str | None = None
    """The model's name in those metrics and that topic. Default: MODEL."""
    nnodes: Degree = 1
    """The hosts that the worker's ranks are dealt to."""
    node_rank: Annotated[int, Field(ge=0)] = 0
    """Which of them this is. Node 0 leads, and serves gRPC."""
    leader: Address | None = None
    """host:port on node 0, where the nodes meet."""
    join_timeout: Amount = 1800
    """Seconds to wait for the other ranks to start, and to load their weights."""

    @model_validator(mode="after")
    def _nodes_can_meet(self) -> Self:
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} needs --nnodes {self.node_rank + 1}.")
        if self.nnodes > self.topology.size:
            raise ValueError(
                f"--nnodes {self.nnodes} needs {self.nnodes} ranks, and this layout has "
                f"{self.topology.size}. Raise --tp or --pp."
            )
        if self.nnodes > 1 and self.leader is None:
            raise ValueError("--nnodes needs --leader, a host:port on node 0.")
        if self.leader is not None:
            host, port = split_address(self.leader)
            if is_wildcard(host) or not 0 < port < 2**16:
                raise ValueError("--leader must be an address and a port that all nodes can reach.")
        return self


class EncoderSettings(WorkerSettings):
    @model_validator(mode="after")
    def _is_one_rank(self) -> Self:
        if self.topology.size > 1:
            raise ValueError("an encoder is one rank. Drop --tp, --pp and --dp, and start several.")
        return self


class RankSettings(WorkerSettings):
    role: Role
    """The worker's role."""
    rank: Count
    """Which rank of the worker to run."""
    rendezvous_token: Secret = None
    """What the rendezvous asks for in place of the services' credentials."""
