"""The settings of `splitserve size` and `splitserve bench steps`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from splitserve.common.config.settings import Count, EngineSettings, split_commas
from splitserve.load.settings import LoadSettings
from splitserve.router.routing.types import Disagg, Policy, RoutingRules


class StepsSettings(EngineSettings):
    json_file: Path
    """Where to write the profile."""
    streams: Count = 16
    """The largest batch to measure. Larger ones are extrapolated."""
    prompt_tokens: Annotated[int, Field(ge=128)] = 2048
    """The longest prompt to measure."""
    rounds: Count = 3
    """How often to measure each."""

    @model_validator(mode="after")
    def _is_of_one_plain_replica(self) -> Self:
        if self.dp > 1 or self.speculate:
            raise ValueError("--dp and --speculate are not simulated. Drop them.")
        return self


class SizeSettings(LoadSettings):
    profiles: Annotated[tuple[Path, ...], BeforeValidator(split_commas), Field(min_length=1)]
    """Files from `splitserve bench steps`, one for each layout to try, separated by commas."""
    good_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of requests that must meet the limits."""
    max_workers: Count = 256
    """The most workers of each role to try."""
    prefill: Annotated[int, Field(ge=0)] | None = None
    """With --decode: simulates this one fleet, with the first profile and the last."""
    decode: Count | None = None
    """Its decode workers."""
    start_up: Annotated[float, Field(ge=0, le=3600)] | None = None
    """Also simulates autoscaling, with workers that take so many seconds to start."""
    disagg: Disagg = "auto"
    """As for the router."""
    router_policy: Policy = "kv"
    """As for the router."""

    @property
    def rules(self) -> RoutingRules:
        return RoutingRules(self.router_policy, self.disagg, self.gap_limit)

    @model_validator(mode="after")
    def _asks_a_question(self) -> Self:
        self._require_together("prefill", "decode")
        if not (self.trace or self.rate):
            raise ValueError("there is no load to size for. Give --trace or --rate.")
        has_limits = self.first_token_limit or self.gap_limit
        if not (has_limits or (self.decode and self.start_up is None)):
            raise ValueError("any fleet would do. Give --first-token-limit or --gap-limit.")
        return self
