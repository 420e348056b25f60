"""Who may call a router: the tenants of `--tenants`, and the operator."""

import hashlib
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from splitserve.common.base.errors import StartupError
from splitserve.common.base.shares import Share
from splitserve.common.config.settings import clean_secret

MAX_FILE_BYTES = 4 << 20
_HEADER = re.compile(r"""\s*\[\[\s*["']?tenants["']?\s*\]\]""")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f]{1,128}", name):
        raise ValueError("it must have 1 to 128 printable characters")
    return name


def _as_tuple(value: object) -> object:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


_Name = Annotated[str, AfterValidator(_check_name)]
_Key = Annotated[str, AfterValidator(clean_secret)]
_Limit = Annotated[int, Field(ge=1, lt=2**53)] | None


class Tenant(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", hide_input_in_errors=True)

    name: _Name
    keys: Annotated[tuple[_Key, ...], BeforeValidator(_as_tuple), Field(repr=False)]
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    models: Annotated[tuple[str, ...] | None, BeforeValidator(_as_tuple)] = None
    requests_per_minute: _Limit = None
    tokens_per_minute: _Limit = None
    max_open: _Limit = None
    cache_namespace: _Name | None = None

    @property
    def share(self) -> Share:
        return Share(self.name, self.weight)

    @property
    def is_operator(self) -> bool:
        return not self.name

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def salted(self, salt: str) -> str:
        """The salt that workers get. Only the operator could choose one that equals it."""
        if self.is_operator:
            return salt
        return hashlib.sha256(f"{self.cache_namespace or self.name}\0{salt}".encode()).hexdigest()


# Whoever has --api-key, or calls a router that asks for no key. It sees the whole fleet.
OPERATOR = Tenant.model_construct(name="", keys=())


@dataclass
class _TableError(Exception):
    table: int | None
    key: object
    text: str


def parse_tenants(path: Path, data: bytes, reserved: list[str]) -> list[Tenant]:
    """Errors name the line, and never show a key. No tenant may have a `reserved` one."""
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES} bytes")
        text = data.decode("utf-8-sig")
        return _tenants_of(tomllib.loads(text), reserved)
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise StartupError(f"--tenants: line {line} of {path} is not UTF-8.") from None
    except (ValueError, RecursionError) as error:
        last = 1 + data.rstrip().count(b"\n")
        cause = str(error).replace("(at end of document)", f"(at line {last}, where it ends)")
        raise StartupError(f"--tenants: cannot read {path} as TOML: {cause}.") from None
    except _TableError as problem:
        line = _line_of(text.split("\n"), problem.table, problem.key)
        raise StartupError(f"--tenants: line {line} of {path}: {problem.text}.") from None


def _tenants_of(document: dict[str, Any], reserved: list[str]) -> list[Tenant]:
    tables = document.pop("tenants", None)
    if document or not (isinstance(tables, list) and tables):
        wanted = "the file must have one or more [[tenants]] tables, and nothing else"
        raise _TableError(None, next(iter(document), "tenants"), wanted)
    tenants: dict[str, Tenant] = {}
    owners = dict.fromkeys(reserved, "--api-key or --admin-key")
    for number, table in enumerate(tables):
        tenant = _tenant_of(number, table)
        if tenants.setdefault(tenant.name, tenant) is not tenant:
            raise _TableError(number, "name", f"a second tenant is named {tenant.name!r}")
        for key in tenant.keys:
            if (owner := owners.setdefault(key, repr(tenant.name))) != repr(tenant.name):
                raise _TableError(number, "keys", f"one of these keys is also that of {owner}")
    return list(tenants.values())


def _tenant_of(number: int, table: object) -> Tenant:
    try:
        return Tenant.model_validate(table)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the better clue.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = first["loc"][0] if first["loc"] else "tenants"
    if first["type"] == "extra_forbidden":  # it is not repeated, as it may be a misplaced secret
        raise _TableError(number, key, f"a tenant has only {', '.join(Tenant.model_fields)}")
    reason = first["msg"].removeprefix("Value error, ").replace("tuple", "list")
    raise _TableError(number, key, f"{key}: {reason}")


def _line_of(lines: list[str], table: int | None, key: object) -> int:
    """That of the key if it has one to itself, or else that of its table. tomllib keeps none."""
    headers = [at for at, line in enumerate(lines) if _HEADER.match(line)]
    start, stop = 0, len(lines)
    if table is not None and table < len(headers):
        start, stop = [*headers, stop][table : table + 2]
    pattern = re.compile(rf"""[\s\[]*["']?{re.escape(str(key))}["']?\s*[=.\]]""")
    return 1 + next((at for at in range(start, stop) if pattern.match(lines[at])), start)
