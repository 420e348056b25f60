"""The settings of the router's benchmarks."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from splitserve.common.config.settings import Count, ModelSettings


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
