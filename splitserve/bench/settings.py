"""The benchmarks' settings, apart from the code that needs torch."""

from splitserve.common.settings import Count, ModelSettings


class PeersSettings(ModelSettings):
    prompt_tokens: Count = 128
    """Tokens in each prompt."""
    output_tokens: Count = 128
    """Tokens to generate from each prompt."""
    streams: Count = 16
    """Requests at once in the second workload. The first has one."""
    rounds: Count = 5
    """How often to measure each engine on each workload."""
