"""The keyword settings of `LLM`, which are flags of `splitserve up` by the same names."""

import os
from typing import Any

from pydantic import ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import EngineSettings, WorkerSettings
from splitserve.router.core.settings import ServingSettings

_FOR_THE_WORKER = {*EngineSettings.model_fields, "step_timeout", "peer_timeout"} - {"dp", "ep"}
_FOR_THE_ROUTER = {"model", "revision", "chat_template", "tool_format"}
# No state leaves the process, and nothing calls its other ranks.
_FIXED = {"transport": "grpc", "grpc_port": 0, "log_level": "warning"}


def read_settings(
    model: str | os.PathLike[str], given: dict[str, Any]
) -> tuple[WorkerSettings, ServingSettings]:
    if given.keys() & {"dp", "ep"}:
        raise StartupError("dp and ep need a router. Use `splitserve up`, or one LLM per replica.")
    if unknown := given.keys() - _FOR_THE_WORKER - _FOR_THE_ROUTER:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values = {name: value for name, value in given.items() if value is not None}
    values["model"] = os.fspath(model)

    def among(names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in names}

    try:
        worker = WorkerSettings.model_validate(among(_FOR_THE_WORKER) | _FIXED)
        return worker, ServingSettings.model_validate(among(_FOR_THE_ROUTER))
    except ValidationError as error:
        first = error.errors()[0]
        setting = f"{first['loc'][0]} cannot be {first['input']!r}: " if first["loc"] else ""
        raise StartupError(setting + first["msg"].removeprefix("Value error, ")) from None
