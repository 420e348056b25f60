"""An LLM server that runs prefill and decode as separate services.

`Client` and `AsyncClient` talk to a server. `LLM` and `AsyncLLM` run the engine in this process.
"""

# ruff: noqa: F403, F405
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Choice",
    "Client",
    "ContextLengthError",
    "DeadlineError",
    "Delta",
    "Event",
    "InvalidRequestError",
    "Logprob",
    "Options",
    "OverloadedError",
    "RequestError",
    "RequestOutput",
    "Result",
    "Route",
    "SamplingParams",
    "StartupError",
    "Stream",
    "StructuredOutputsParams",
    "TensorShard",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
    "WeightOffer",
]

if TYPE_CHECKING:
    from splitserve.client import *
    from splitserve.from_vllm.inputs import (
        SamplingParams,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
    )
    from splitserve.from_vllm.outputs import RequestOutput
    from splitserve.offline.llm import LLM, AsyncLLM
    from splitserve.trainer import TensorShard, WeightOffer
else:
    _OUTSIDE_THE_CLIENT = {
        "offline.llm": ["LLM", "AsyncLLM"],
        "from_vllm.inputs": [
            "SamplingParams",
            "StructuredOutputsParams",
            "TextPrompt",
            "TokensPrompt",
        ],
        "from_vllm.outputs": ["RequestOutput"],
        "trainer": ["TensorShard", "WeightOffer"],
    }

    # Every process imports this package, and only the engine may cost it torch.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'splitserve' has no attribute {name!r}")
        module = next((m for m, names in _OUTSIDE_THE_CLIENT.items() if name in names), "client")
        return getattr(import_module(f"splitserve.{module}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
