"""The comparison's settings, apart from the code that needs torch."""

import shlex
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from splitserve.bench.settings import Quantizer, WorkloadSettings
from splitserve.common.config.settings import Count, ModelSettings, Repeated, split_commas

_ByDefault = Literal[
    "single", "batch", "prompt", "stalls", "goodput", "handoff", "int8", "memory", "idle"
]
Workload = Literal[_ByDefault, "context", "start", "tp"]
Family = Literal["nemotron_h", "qwen3_moe", "qwen3_5_text", "gemma3_text"]


def _check_peer(peer: str) -> str:
    name, _, command = peer.partition("=")
    if len(name.split()) != 1 or not shlex.split(command):
        raise ValueError("it must be NAME=COMMAND")
    if "{port}" not in command:
        raise ValueError("its command must have {port}, where the server is to listen")
    return peer


Peers = Annotated[tuple[Annotated[str, AfterValidator(_check_peer)], ...], Repeated]


class RacedModel(ModelSettings):
    quantize: Literal["none", Quantizer] = "none"
    """As for `up`. Give the peers weights of the same width."""


class PeersSettings(WorkloadSettings, RacedModel):
    peer: Peers = ()
    """NAME=COMMAND of an OpenAI-compatible server, with {port}, {cores} and {batch}. Repeatable."""
    int8_peer: Peers = ()
    """The same, for a server with 8-bit weights."""
    no_transformers: bool = False
    """Leaves out transformers, which otherwise races weights that are not quantised."""
    workloads: Annotated[tuple[Workload, ...], BeforeValidator(split_commas)] = get_args(_ByDefault)
    """Which to measure. There are also context, start and tp."""
    batches: Annotated[tuple[Count, ...], BeforeValidator(split_commas), Field(min_length=1)] = (
        32, 128, 2048,
    )  # fmt: skip
    """The most tokens in a step, to try for splitserve and for {batch}."""
    long_prompt_tokens: Annotated[int, Field(ge=16)] = 1024
    """Tokens in a long prompt. Those that stall the streams have half as many again."""
    context_tokens: Count = 7000
    """Tokens before those that the context workload decodes."""
    against: Path | None = None
    """Another checkout of splitserve, with its kernels built, for the start and tp workloads."""
    requests: Count = 16
    """How many to send at each rate."""
    plot_dir: Path | None = None
    """Where to draw the stalls and the goodput."""

    @model_validator(mode="after")
    def _can_be_measured(self) -> Self:
        if self.against and {"start", "tp"}.isdisjoint(self.workloads):
            raise ValueError("only start and tp use --against. Add one to --workloads.")
        if "context" in self.workloads and self.output_tokens < 2:
            raise ValueError("the context workload needs --output-tokens 2 or more.")
        return self


class UpdatesSettings(WorkloadSettings, RacedModel):
    prompt_tokens: Count = 32
    """Tokens in each prompt."""
    output_tokens: Count = 48
    """Tokens to generate from each prompt."""
    streams: Count = 4
    """Requests at once."""
    rounds: Count = 3
    """How often to measure each mode."""


class ImagesSettings(UpdatesSettings):
    rounds: Count = 3
    """How often to measure."""
    width: Count = 1024
    """Of each picture, in pixels."""
    height: Count = 768
    """Of each picture."""
    peer: Peers = ()
    """NAME=COMMAND, as for `bench peers`. Repeatable."""
    no_transformers: bool = False
    """Leaves out transformers."""


class _MadeUpSettings(WorkloadSettings):
    folder: Path | None = None
    """Where to keep the random weights. Default: a temporary folder."""
    save_only: bool = False
    """Only writes them to --folder, so that you can convert them for a peer."""

    @model_validator(mode="after")
    def _has_somewhere_to_save(self) -> Self:
        if self.save_only and not self.folder:
            raise ValueError("--save-only needs --folder.")
        return self


class AdaptersSettings(_MadeUpSettings, RacedModel):
    adapters: Annotated[int, Field(ge=1, le=256)] = 8
    """How many the streams use, and the workers hold."""
    registered: Annotated[int, Field(ge=1, le=2048)] = 200
    """How many the server is given."""
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The rank of each."""
    peer: Peers = ()
    """NAME=COMMAND, as for `bench peers`, of a llama.cpp server with those adapters. Repeatable."""

    @model_validator(mode="after")
    def _has_enough(self) -> Self:
        if self.registered < self.adapters:
            raise ValueError("--registered must be at least --adapters.")
        return self


class FamiliesSettings(_MadeUpSettings):
    families: Annotated[tuple[Family, ...], BeforeValidator(split_commas)] = get_args(Family)
    """Which models to race."""
    peer: Peers = ()
    """NAME=COMMAND, as for `bench peers`. In it, {model} is a model's folder. Repeatable."""
    no_transformers: bool = False
    """Leaves out transformers."""
