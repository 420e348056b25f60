"""Holds each tenant to its limits, as far as this router serves it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from splitserve.router.core.errors import RateLimitError
from splitserve.router.core.tenants import Tenant

_MINUTE = 60


@dataclass(slots=True)
class _Bucket:
    """It holds a minute's worth. The limit is given each time, since it may change."""

    used: float = 0
    at: float = 0

    def level(self, limit: int, now: float) -> float:
        self.used, self.at = max(0, self.used - (now - self.at) * limit / _MINUTE), now
        return self.used

    def wait(self, amount: int, limit: int, now: float) -> float:
        """More than a minute's worth needs a full bucket, and leaves a debt."""
        return (self.level(limit, now) + min(amount, limit) - limit) * _MINUTE / limit


@dataclass(slots=True)
class _Account:
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    open: int = 0


class Quotas:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts = defaultdict[str, _Account](_Account)

    @contextmanager
    def opening(self, tenant: Tenant) -> Iterator[None]:
        """Counts a request, unless it is refused."""
        account = self._accounts[tenant.name]
        if tenant.max_open and account.open >= tenant.max_open:
            raise RateLimitError(f"{tenant.max_open} open requests (max_open)", 1)
        self._take(account.tokens, 1, tenant.tokens_per_minute, "tokens", keep=False)
        self._take(account.requests, 1, tenant.requests_per_minute, "requests")
        account.open += 1
        try:
            yield
        finally:
            account.open -= 1

    def take_prompt(self, tenant: Tenant, tokens: int) -> None:
        self._take(self._accounts[tenant.name].tokens, tokens, tenant.tokens_per_minute, "tokens")

    def take_output(self, tenant: Tenant, tokens: int) -> None:
        """A reply is never cut short. It may leave a debt, for which later requests wait."""
        if limit := tenant.tokens_per_minute:
            bucket = self._accounts[tenant.name].tokens
            bucket.used = bucket.level(limit, self._clock()) + tokens

    def headers(self, tenant: Tenant) -> dict[str, str]:
        """OpenAI's, for each limit that the tenant has."""
        headers, account = {}, self._accounts[tenant.name]
        for unit, bucket, limit in [
            ("requests", account.requests, tenant.requests_per_minute),
            ("tokens", account.tokens, tenant.tokens_per_minute),
        ]:
            if limit:
                used = bucket.level(limit, self._clock())
                headers[f"x-ratelimit-limit-{unit}"] = str(limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(limit - used)))
                headers[f"x-ratelimit-reset-{unit}"] = _duration(used * _MINUTE / limit)
        return headers

    def _take(
        self, bucket: _Bucket, amount: int, limit: int | None, unit: str, keep: bool = True
    ) -> None:
        if limit:
            if (seconds := bucket.wait(amount, limit, self._clock())) > 0:
                raise RateLimitError(f"{limit} {unit} a minute ({unit}_per_minute)", seconds)
            bucket.used += amount * keep


def _duration(seconds: float) -> str:
    """As in 20ms, 1.5s and 6m0s."""
    if 0 < (milliseconds := math.ceil(1000 * seconds)) < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 1000 * _MINUTE)
    return f"{minutes}m" * bool(minutes) + f"{rest / 1000:g}s"
