"""Reads which models a router serves: MODEL, and those in --more-models."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.router.core.settings import FleetSettings, RouterSettings

_INHERITED = {"disagg", "router_policy", "failover_timeout", "max_failovers"}
_INHERITED |= {"first_token_limit", "gap_limit", "switch_roles"}


def read_catalog(settings: RouterSettings) -> list[FleetSettings]:
    catalog: list[FleetSettings] = [settings]
    if (path := settings.more_models) is None:
        return catalog
    inherited = settings.model_dump(include=_INHERITED)
    for number, table in enumerate(_read_tables(path), 1):
        where = f"--more-models: model {number} of {path}"
        entry = _read_entry(inherited | {k.replace("-", "_"): v for k, v in table.items()}, where)
        if any(entry.name == other.name for other in catalog):
            raise StartupError(
                f"{where} is the second named {entry.name!r}. Change its served_model_name."
            )
        catalog.append(entry)
    return catalog


def _read_tables(path: Path) -> list[dict[str, Any]]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartupError(f"--more-models: cannot read {path} as TOML ({error}).") from None
    tables = document.pop("models", [])
    if document or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        raise StartupError(f"--more-models: {path} may hold nothing but [[models]] tables.")
    return tables


def _read_entry(values: dict[str, Any], where: str) -> FleetSettings:
    try:
        return FleetSettings.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the better clue.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = f", {first['loc'][0]}" if first["loc"] else ""
        raise StartupError(f"{where}{key}: {first['msg'].removeprefix('Value error, ')}") from None
