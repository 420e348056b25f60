"""The options of vLLM that we take, as flags of `splitserve serve` or as keywords of `LLM`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB
from splitserve.common.config.settings import ADAPTER_SLOTS
from splitserve.from_vllm.values import (
    read_adapters,
    read_context,
    read_object,
    read_one,
    read_quantity,
    read_speculative_config,
)


class Given(NamedTuple):
    """A setting's value, and the name under which the user gave it."""

    value: Any
    source: str


@dataclass(frozen=True, slots=True)
class Option:
    read: Callable[[Any], dict[str, Any]]  # to our settings, of which None is unset
    setting: str = ""  # the one of ours that it stands for
    needless: str = ""  # or else why there is none
    nargs: int | str | None = None  # as in argparse: 0 is a switch
    short: str = ""


def _renamed(setting: str, read: Callable[[Any], Any] = lambda v: v, **more: Any) -> Option:
    return Option(lambda value: {setting: read(value)}, setting, **more)


def _respelled(setting: str, spellings: Mapping[str, Any], **more: Any) -> Option:
    """Other values pass as they are, for the setting to judge."""
    return _renamed(setting, lambda value: spellings.get(str(value), value), **more)


def _switch(setting: str, on: Any = True, off: Any = None, **more: Any) -> Option:
    return _renamed(setting, lambda value: on if value else off, nargs=0, **more)


def _needless(why: str, *values: Any, nargs: int | None = None) -> Option:
    """It asks for what is so anyway, provided that it has one of any `values`."""

    def check(value: Any) -> dict[str, Any]:
        if values and value not in values:
            raise ValueError(why)
        return {}

    return Option(check, needless=why, nargs=nargs)


def _read_quantization(method: Any) -> str | None:
    if method in ("fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block"):
        return "fp8"
    if not re.search("awq|gptq|modelopt|mxfp4|compressed.tensors|wna16|gguf", str(method)):
        raise ValueError("--quantize has int4, int8 and fp8, and a checkpoint names its own format")
    return None


def _read_modules(names: Any) -> str:
    return names if isinstance(names, str) else ",".join(names)


_DTYPES = {"half": "float16", "float": "float32"}
_DTYPES |= {f"torch.{name}": name for name in ("float16", "bfloat16", "float32")}
_KV_DTYPES = {"int8_per_token_head": "int8", "fp8_per_token_head": "fp8"}
_LOAD_FORMATS = dict.fromkeys(["hf", "safetensors", "fastsafetensors", "runai_streamer", "gguf"])
_TOOL_PARSERS = {
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
    "openai": "harmony",
    "hf": "auto",
}
_QUIET = _needless("requests that go well are not logged, and nor are statistics", nargs=0)

OPTIONS = {
    "model": _renamed("model"),
    "served_model_name": _renamed("served_model_name", read_one, nargs="+"),
    "port": _renamed("http_port"),
    "api_key": _renamed("api_key", read_one, nargs="+"),
    "ssl_certfile": _renamed("tls_cert"),
    "ssl_keyfile": _renamed("tls_key"),
    "tensor_parallel_size": _renamed("tp", short="-tp"),
    "pipeline_parallel_size": _renamed("pp", short="-pp"),
    "data_parallel_size": _renamed("dp", short="-dp"),
    "enable_expert_parallel": _switch("ep", short="-ep"),
    "dtype": _respelled("dtype", _DTYPES),
    "quantization": _renamed("quantize", _read_quantization, short="-q"),
    "load_format": _respelled("load_format", _LOAD_FORMATS | {"dummy": "random"}),
    "max_model_len": _renamed("max_model_len", read_context),
    "max_num_seqs": _renamed("max_running"),
    "max_num_batched_tokens": _renamed("max_batch_tokens", read_quantity),
    "kv_cache_dtype": _respelled("kv_dtype", _KV_DTYPES),
    "kv_cache_memory_bytes": _renamed("kv_cache_gb", lambda size: read_quantity(size) / GIB),
    "kv_offloading_size": _renamed("host_cache_gb", float),
    "device_memory_utilization": _renamed("gpu_memory_utilization"),
    "enforce_eager": _switch("no_cuda_graphs"),
    "async_scheduling": _switch("overlap_steps", "auto", "off"),
    "speculative_config": Option(read_speculative_config, "speculate", short="-sc"),
    "tool_call_parser": _respelled("tool_format", _TOOL_PARSERS),
    "enable_lora": _switch("max_loras", ADAPTER_SLOTS),
    "lora_modules": _renamed("lora", read_adapters, nargs="+"),
    "lora_target_modules": _renamed("lora_target_modules", _read_modules, nargs="+"),
    "max_cpu_loras": _needless("an adapter that is evicted is read from its file again"),
    "log_level": _renamed("log_level", lambda level: str(level).lower()),
    "enable_log_requests": _switch("log_requests", "all"),
    "otlp_traces_endpoint": _renamed(
        "otlp_endpoint", lambda url: re.sub(r"^(grpc://|(?!\w+://))", "http://", url, count=1)
    ),
    "enable_prefix_caching": _needless(
        "the prefix cache is always on, and a request with a new cache_salt hits nothing",
        True,
        nargs=0,
    ),
    "enable_chunked_prefill": _needless("long prompts are always chunked", True, nargs=0),
    "scheduling_policy": _needless("requests go by priority, then by age", "priority", "fcfs"),
    "enable_auto_tool_choice": _needless("tool calls are always parsed", nargs=0),
    "reasoning_parser": _needless("the chat template says how the model thinks"),
    "trust_remote_code": _needless("a checkpoint's own code is never run", nargs=0),
    "tokenizer_mode": _needless("the tokenizer is the checkpoint's own", "auto", "hf"),
    "generation_config": _needless("sampling defaults come from generation_config.json", "auto"),
    "runner": _needless("only models that generate text are served", "auto", "generate"),
    "limit_mm_per_prompt": _needless("no memory is set aside for a number of images"),
    "mamba_cache_mode": _needless("the prefix cache always keeps recurrent state", "align", "all"),
    "mamba_ssm_cache_dtype": _needless("recurrent state is kept in float32", "auto", "float32"),
    "distributed_executor_backend": _needless("ranks are child processes", "mp", "uni"),
    "disable_custom_all_reduce": _needless("a GPU's ranks use only NCCL", nargs=0),
    "enable_prompt_tokens_details": _needless("usage always counts the cached tokens", nargs=0),
    "enable_request_id_headers": _needless("replies always have an X-Request-Id", nargs=0),
    "disable_log_requests": _QUIET,
    "disable_log_stats": _QUIET,
    "disable_uvicorn_access_log": _QUIET,
}
# Options that set one key of another, as `--speculative-config.method` also does.
SHORTHANDS = {
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}
VLLM_VARIABLES = {"VLLM_API_KEY": "api_key", "VLLM_BATCH_INVARIANT": "deterministic"}


def translate(
    options: Mapping[str, Any],
    ours: dict[str, Given],
    variables: dict[str, Given] | None = None,
    spell: Callable[[str], str] = str,
) -> dict[str, Given]:
    """Our own settings win over vLLM's `options`, and those over `variables`.

    `spell` writes an option's name as the user did.
    """
    options = {SHORTHANDS.get(name, name): value for name, value in options.items()}
    found: dict[str, Given] = {}
    for name in dict.fromkeys(path.partition(".")[0] for path in options):
        keys = {p.partition(".")[2]: v for p, v in options.items() if p.startswith(f"{name}.")}
        value = options.get(name, {})
        try:
            settings = OPTIONS[name].read(read_object(value) | keys if keys else value)
        except (TypeError, ValueError) as error:
            shown = (
                "off" if value is False else "used" if keys or name == "api_key" else repr(value)
            )
            raise StartupError(f"{spell(name)} cannot be {shown}: {error}.") from None
        found |= {key: Given(v, spell(name)) for key, v in settings.items() if v is not None}
    given = variables or {}
    return given | _for_a_whole_worker(found, given | found | ours) | ours


def _for_a_whole_worker(found: dict[str, Given], every: Mapping[str, Given]) -> dict[str, Given]:
    """vLLM gives sizes for one GPU or one replica. A bad degree is refused later, by its name."""
    degrees = (str(every[name].value) if name in every else "1" for name in ("tp", "pp", "dp"))
    tp, pp, dp = (int(degree) if degree.isdecimal() else 1 for degree in degrees)
    for setting, count in (("kv_cache_gb", tp * pp * dp), ("host_cache_gb", dp)):
        if size := found.get(setting):
            found[setting] = size._replace(value=size.value * count)
    if dp == 1:  # the ranks of one replica divide the experts' weights anyway
        found.pop("ep", None)
    return found
