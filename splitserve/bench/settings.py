"""The benchmarks' settings, apart from the code that needs torch."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from splitserve.common.config.settings import (
    Amount,
    Count,
    KvDtype,
    ModelSettings,
    Proposer,
    Repeated,
    Settings,
    split_commas,
)

StreamApi = Literal["chat", "completions", "responses", "messages", "grpc"]
StreamCase = Literal["paced", "tenfold", "lockstep"]
Quantizer = Literal["int4", "int8", "fp8"]

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


class WorkloadSettings(Settings):
    prompt_tokens: Count = 128
    """Tokens in each prompt."""
    output_tokens: Count = 128
    """Tokens to generate from each prompt."""
    streams: Count = 16
    """Requests at once."""
    rounds: Count = 5
    """How often to measure each engine on each workload."""


class KernelsSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to measure."""
    quick: bool = False
    """Tiny shapes, to see that it runs."""


class TransferSettings(Settings):
    tokens: Count = 4096
    """The length of the prompt whose cache is moved."""
    rounds: Count = 9
    """How often to measure each handoff."""


class PerplexitySettings(ModelSettings):
    text: Path | None = None
    """A UTF-8 file. Default: the language reference that comes with Python."""
    windows: Count = 32
    """How many stretches of the text to score."""
    tokens: Annotated[int, Field(ge=2)] = 512
    """The length of each."""
    stride: Count | None = None
    """Tokens from the start of one window to the next. Default: spread over the text."""
    skip_tokens: Annotated[int, Field(ge=0)] = 0
    """Tokens at the start of each window whose predictions are not scored."""
    quantize: Annotated[tuple[Quantizer, ...], BeforeValidator(split_commas)] = ()
    """Modes to compare, of int4, int8 and fp8. Default: int8, if nothing else is asked for."""
    kv_dtypes: Annotated[tuple[KvDtype, ...], BeforeValidator(split_commas)] = ()
    """KV dtypes to compare. Default: float32, int8 and both fp8, if nothing else is asked for."""
    checkpoint: Annotated[tuple[str, ...], Repeated] = ()
    """Another checkpoint of the model to compare, such as a GGUF file. Repeatable."""

    @model_validator(mode="after")
    def _scores_something(self) -> Self:
        if self.skip_tokens > self.tokens - 2:
            raise ValueError(
                f"--skip-tokens leaves nothing to score. Use {self.tokens - 2} or less."
            )
        return self


class SpeculationSettings(ModelSettings):
    speculate: Proposer | None = None
    """draft:MODEL or eagle3:MODEL, to measure beside ngram."""
    output_tokens: Count = 128
    """The most tokens in a reply."""
    streams: Count = 16
    """Requests at once, in the last workload."""
    rounds: Count = 5
    """How often to measure each proposer on each workload."""


class FaultsSettings(ModelSettings):
    prompt_tokens: Count = 512
    """Tokens in each prompt."""
    output_tokens: Annotated[int, Field(ge=16)] = 128
    """Tokens to generate. A decode worker fails after an eighth of them."""
    peer_timeout: Annotated[Amount, Field(ge=2)] = 10
    """As for `up`."""
    rounds: Count = 3
    """How often to cause each fault."""


class FairnessSettings(ModelSettings):
    prefill: Annotated[int, Field(ge=0, le=1)] = 1
    """Prefill workers. 0 serves aggregated."""
    output_tokens: Count = 100
    """Tokens in each choice of the request that takes every place."""
    prompts: Count = 20
    """How many long prompts come at once."""
    prompt_tokens: Count = 2000
    """Tokens in each of those."""
    rounds: Count = 3
    """How often to measure each load, alone and with the short requests."""


class TenantsSettings(ModelSettings):
    prefill: Annotated[int, Field(ge=0, le=1)] = 1
    """Prefill workers. 0 serves aggregated."""
    prompt_tokens: Count = 512
    """Tokens in each prompt, of both tenants."""
    output_tokens: Count = 32
    """Tokens in each reply."""
    requests: Count = 40
    """How many the light tenant sends, alone and beside the other."""


class DiskSettings(ModelSettings):
    prompt_tokens: Annotated[int, Field(ge=512)] = 7000
    """Tokens in the prompt."""
    rounds: Count = 3
    """How often to measure each."""


class RolesSettings(ModelSettings):
    prompt_rate: Amount = 0.7
    """Requests a second in the first half, which have 1,024 tokens of prompt and 8 of reply."""
    reply_rate: Amount = 1.6
    """And in the second, which have 16 and 256."""
    seconds: Amount = 60
    """The length of each half."""
    first_token_limit: Amount = 6
    """As for `up`."""
    gap_limit: Amount = 0.1
    """As for `up`."""


class UpkeepSettings(ModelSettings):
    workers: Annotated[tuple[Count, ...], BeforeValidator(split_commas)] = (100, 1000)
    """The fleets' sizes, separated by commas."""
    rate: Amount = 10
    """Requests a second, whatever the size."""
    seconds: Amount = 15
    """How long to measure each."""


class HostSettings(Settings):
    against: Path | None = None
    """Another checkout of splitserve, with its kernels built, to measure in turns with this one."""
    steps: Count = 128
    """Decode steps to time in each round."""
    rounds: Count = 5
    """How often to measure each batch."""


class StreamsSettings(ModelSettings):
    apis: Annotated[tuple[StreamApi, ...], BeforeValidator(split_commas)] = get_args(StreamApi)
    """Which to measure, separated by commas."""
    streams: Count = 1000
    """Open streams."""
    cases: Annotated[tuple[StreamCase, ...], BeforeValidator(split_commas)] = get_args(StreamCase)
    """paced: steps keep their pace. tenfold: the same, with ten times the streams. lockstep: a step
    waits until every client has the token before."""
    output_tokens: Count = 128
    """Tokens to time in each, from when all are open to their end."""
    step_seconds: Amount = 0.025
    """The time between the simulated workers' steps, where they keep a pace."""
    rounds: Count = 3
    """How often to measure each."""


class RoutingSettings(ModelSettings):
    trace: Path
    """A JSON Lines file in Mooncake's format, with `hash_ids` in each row."""
    requests: Count = 2000
    """How many of its first rows to replay."""
    prefill: Annotated[int, Field(ge=1, le=64)] = 4
    """Prefill workers."""
    cache_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of the distinct blocks that all the caches together can hold."""
    streams: Count = 4
    """Requests at once."""


class DecisionsSettings(ModelSettings):
    workers: Annotated[int, Field(ge=2)] = 256
    """Simulated workers, half of each role."""
    blocks: Count = 1_000_000
    """Distinct blocks in their caches."""
    prompt_tokens: Annotated[int, Field(ge=64)] = 8000
    """Tokens in the prompt."""
    rounds: Count = 50
    """How often to measure each case."""
