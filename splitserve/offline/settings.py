"""The keyword settings of `LLM`, which are flags of `splitserve serve` by the same names."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import EngineSettings, WorkerSettings
from splitserve.from_vllm.advice import advice_for
from splitserve.from_vllm.options import OPTIONS, SHORTHANDS, Given, translate
from splitserve.router.core.settings import ServingSettings

_FOR_THE_WORKER = {*EngineSettings.model_fields, "peer_timeout"} - {"dp", "ep"}
_FOR_THE_ROUTER = {"model", "revision", "chat_template", "tool_format", "lora", "logprobs_mode"}
_FOR_THE_ROUTER.add("language_model_only")
# No state leaves the process, and nothing calls its other ranks.
_FIXED = {"transport": "grpc", "grpc_port": 0, "log_level": "warning"}


def read_settings(
    model: str | os.PathLike[str], given: dict[str, Any]
) -> tuple[WorkerSettings, ServingSettings]:
    if isinstance(named := given.get("lora"), Mapping):
        given = given | {"lora": [f"{name}={os.fspath(path)}" for name, path in named.items()]}
    values = _in_our_names(given | {"model": os.fspath(model)})
    if "ep" in values or values.pop("dp", Given(1, "")).value != 1:
        raise StartupError("dp and ep need a router. Use `splitserve up`, or one LLM per replica.")
    if unknown := values.keys() - _FOR_THE_WORKER - _FOR_THE_ROUTER:
        raise TypeError(f"unexpected keyword argument {values[min(unknown)].source!r}")

    def among(names: set[str]) -> dict[str, Any]:
        return {name: value for name, (value, _) in values.items() if name in names}

    try:
        worker = WorkerSettings.model_validate(among(_FOR_THE_WORKER) | _FIXED)
        return worker, ServingSettings.model_validate(among(_FOR_THE_ROUTER))
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"] and values[str(first["loc"][0])].source
        setting = f"{name} cannot be {first['input']!r}: " if name else ""
        raise StartupError(setting + first["msg"].removeprefix("Value error, ")) from None


def _in_our_names(given: dict[str, Any]) -> dict[str, Given]:
    ours, vllms, taken = {}, {}, _FOR_THE_WORKER | _FOR_THE_ROUTER
    for name, value in given.items():
        if name in OPTIONS or name in SHORTHANDS:
            vllms[name] = value
        elif name in taken or not (advice := advice_for(name, taken)):
            ours[name] = Given(value, name)
        elif value:  # such as `enable_prompt_embeds=False`, which asks for nothing
            raise StartupError(f"LLM has no {name}. {advice}.")
    ours = {name: one for name, one in ours.items() if one.value is not None or name not in taken}
    return translate({n: value for n, value in vllms.items() if value is not None}, ours)
