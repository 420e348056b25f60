"""What load to make, and what counts as serving it well."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from splitserve.common.config.settings import Amount, Count, Secret, Settings

DEFAULT_REQUESTS = 200


class LoadSettings(Settings):
    trace: Path | None = None
    """Requests and their times, as Mooncake JSON Lines or as Azure CSV."""
    speedup: Amount = 1
    """Replays the trace this many times as fast."""
    rate: Amount | None = None
    """Requests a second, in a Poisson process. With --trace, in place of its times."""
    requests: Count | None = None
    """How many to send. Default: the whole trace, or 200."""
    prompt_tokens: Count = 128
    """Tokens in each prompt, without --trace."""
    output_tokens: Count = 128
    """Tokens in each reply, without --trace."""
    seed: int = 0
    """For the times and the prompts. A server may have cached those of an earlier run."""
    first_token_limit: Amount | None = None
    """Seconds within which a request's first token must come, for it to count as good."""
    gap_limit: Amount | None = None
    """The same for the 99th percentile of the gaps between its tokens."""


class ServeSettings(LoadSettings):
    url: Annotated[str, Field(pattern=r"^(https?|grpcs?)://\S+$")] = "http://127.0.0.1:8000"
    """Any OpenAI-compatible server, or grpc://host:port for splitserve's gRPC."""
    served_model_name: str | None = None
    """The model to ask for. Default: the first that the server lists."""
    api_key: Secret = None
    """The server's API key."""
    streams: Count | None = None
    """Keeps this many requests open, in place of --rate or a trace's times."""
    vocab_size: Annotated[int, Field(ge=128)] = 32000
    """Prompts are random token ids below this."""
    request_timeout: Amount = 600
    """Seconds after which a request counts as failed."""
    json_file: Path | None = None
    """Where to write the figures, and every request's."""
    plot_file: Path | None = None
    """Where to draw the latencies, as PNG, SVG or PDF."""

    @model_validator(mode="after")
    def _has_one_pace(self) -> Self:
        if self.streams and self.rate:
            raise ValueError("--streams and --rate both set the pace. Drop one.")
        return self
