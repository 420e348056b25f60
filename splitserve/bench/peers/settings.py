"""The comparison's settings, apart from the code that needs torch."""

import shlex
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from splitserve.bench.settings import WorkloadSettings
from splitserve.common.config.settings import Count, ModelSettings, Repeated, split_commas

Workload = Literal["single", "batch", "prompt", "stalls", "goodput", "handoff", "int8", "memory"]


def _check_peer(peer: str) -> str:
    name, _, command = peer.partition("=")
    if len(name.split()) != 1 or not shlex.split(command):
        raise ValueError("it must be NAME=COMMAND")
    if "{port}" not in command:
        raise ValueError("its command must have {port}, where the server is to listen")
    return peer


Peers = Annotated[tuple[Annotated[str, AfterValidator(_check_peer)], ...], Repeated]


class PeersSettings(WorkloadSettings, ModelSettings):
    peer: Peers = ()
    """NAME=COMMAND of an OpenAI-compatible server, with {port}, {cores} and {batch}. Repeatable."""
    int8_peer: Peers = ()
    """The same, for a server with 8-bit weights."""
    workloads: Annotated[tuple[Workload, ...], BeforeValidator(split_commas)] = get_args(Workload)
    """Which to measure."""
    batches: Annotated[tuple[Count, ...], BeforeValidator(split_commas), Field(min_length=1)] = (
        32, 128, 2048,
    )  # fmt: skip
    """The most tokens in a step, to try for splitserve and for {batch}."""
    long_prompt_tokens: Annotated[int, Field(ge=16)] = 1024
    """Tokens in a long prompt. Those that stall the streams have half as many again."""
    requests: Count = 16
    """How many to send at each rate."""
    plot_dir: Path | None = None
    """Where to draw the stalls and the goodput."""
