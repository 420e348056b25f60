"""`splitserve serve`: the flags of `up`, and those of `vllm serve` as vLLM lets them be written."""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from pydantic import Field

from splitserve.common.config.settings import Port, flag_name
from splitserve.from_vllm.advice import advice_for, option_name
from splitserve.from_vllm.options import OPTIONS, SHORTHANDS
from splitserve.supervisor.settings import StackSettings

_PREFIX = "vllm."  # before an option's name in the parsed arguments


class VllmServeSettings(StackSettings):
    """As with vLLM, it loads the model once, and two servers need only differ in their --port."""

    prefill: Annotated[int, Field(ge=0, le=64)] = 0
    """Prefill workers. 0 serves aggregated."""
    grpc_port: Port = 0
    """The gRPC port. 0 picks a free one."""


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Each takes the place of any flag of ours with its name."""
    group = parser.add_argument_group("vLLM's flags")
    group.add_argument("--config", metavar="FILE", help="A YAML file of flags.")
    for name, option in OPTIONS.items():
        flags = [flag_name(name), *filter(None, [option.short])]
        details: dict[str, Any] = {"metavar": "VALUE", "nargs": option.nargs}
        if option.nargs == 0:
            details = {"action": argparse.BooleanOptionalAction}
        meaning: str | None = f"No effect: {option.needless}."
        if option.setting == name:
            meaning = VllmServeSettings.model_fields[name].description
        elif option.setting:
            meaning = f"As in vLLM. It sets {flag_name(option.setting)}."
        group.add_argument(*flags, dest=_PREFIX + name, help=meaning, **details)
    for name, path in SHORTHANDS.items():
        meaning = "Sets {1} in {0}.".format(*flag_name(path).split("."))
        group.add_argument(flag_name(name), dest=_PREFIX + name, metavar="VALUE", help=meaning)


def in_our_spelling(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """With dashes for underscores, and with the flags of a `--config` file first, so others win."""
    configs = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    configs.add_argument("--config", type=Path, nargs="?")
    path = configs.parse_known_args(words)[0].config
    try:
        config = msgspec.yaml.decode(path.read_bytes(), type=dict[str, Any]) if path else {}
    except (OSError, msgspec.DecodeError) as error:
        # YAML's errors quote the file, which may hold a key.
        reason = error.strerror if isinstance(error, OSError) else "it is not a YAML mapping"
        parser.exit(2, f"error: cannot read the file of --config: {reason}.\n")
    words = [*(word for pair in config.items() for word in _as_flag(*pair)), *words]
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]


def add_key_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """For those such as `--speculative-config.method`, which set one key of an object."""
    for flag in {word.partition("=")[0] for word in words}:
        name, _, key = flag.removeprefix("--").replace("-", "_").partition(".")
        if flag.startswith("--") and key and name in OPTIONS:
            parser.add_argument(flag, dest=f"{_PREFIX}{name}.{key}", help=argparse.SUPPRESS)


def vllm_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {n.removeprefix(_PREFIX): value for n, value in given.items() if n.startswith(_PREFIX)}


def explain_unknown(words: Sequence[str], settings: Collection[str]) -> str | None:
    """The first of those that is a flag of vLLM's, and what to do about it."""
    for flag in (re.split(r"[=.\s]", word)[0] for word in words if word.startswith("-")):
        if advice := advice_for(option_name(flag), settings):
            return f"{flag}. {advice}"
    return None


def _as_flag(key: str, value: Any) -> Iterator[str]:
    if value is True:
        yield f"--{key}"
    elif value is False and key.replace("-", "_") in OPTIONS:
        yield f"--no-{key}"
    elif isinstance(value, list) and key.replace("-", "_") in OPTIONS:
        yield from [f"--{key}={value[0]}"] if len(value) == 1 else [f"--{key}", *map(str, value)]
    elif value is not None and value is not False:
        yield f"--{key}={json.dumps(value) if isinstance(value, dict | list) else value}"
