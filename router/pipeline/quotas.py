"""Holds each tenant to its limits, as far as this router serves it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from splitserve.common.base.errors import OverloadedError, UnavailableError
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

    def require(self, amount: int, limit: int, now: float, unit: str) -> None:
        """More than a minute's worth needs a full bucket."""
        if (lacking := self.level(limit, now) + min(amount, limit) - limit) > 0:
            reached = f"{limit} {unit} a minute ({unit}_per_minute)"
            raise RateLimitError(reached, lacking * _MINUTE / limit)


@dataclass(slots=True)
class _Account:
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    open: int = 0


@dataclass(slots=True)
class Charge:
    """What one request takes of its tenant's tokens. A resumed one is never refused for them."""

    _tokens: _Bucket
    _limit: int | None
    _clock: Callable[[], float]
    _is_resumed: bool
    refundable: int = 0  # until there is a reply

    def add_prompt(self, tokens: int) -> None:
        if self._limit:
            if not self._is_resumed:
                self._tokens.require(tokens, self._limit, self._clock(), "tokens")
            self.add_output(tokens)
            self.refundable = tokens

    def add_output(self, tokens: int) -> None:
        """A reply is never cut short. It may leave a debt, for which later requests wait."""
        if self._limit:
            self._tokens.used = self._tokens.level(self._limit, self._clock()) + tokens
            self.refundable = 0


class Quotas:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts = defaultdict[str, _Account](_Account)

    @contextmanager
    def opening(self, tenant: Tenant, is_resumed: bool = False) -> Iterator[Charge]:
        """Counts a request, unless it is refused."""
        account, now = self._accounts[tenant.name], self._clock()
        if tenant.max_open and account.open >= tenant.max_open:
            raise RateLimitError(f"{tenant.max_open} open requests (max_open)", 1)
        if tenant.tokens_per_minute and not is_resumed:
            account.tokens.require(1, tenant.tokens_per_minute, now, "tokens")
        if tenant.requests_per_minute and not is_resumed:
            account.requests.require(1, tenant.requests_per_minute, now, "requests")
            account.requests.used += 1
        charge = Charge(account.tokens, tenant.tokens_per_minute, self._clock, is_resumed)
        account.open += 1
        try:
            yield charge
        except (OverloadedError, UnavailableError):
            charge.add_output(-charge.refundable)
            raise
        finally:
            account.open -= 1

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


def _duration(seconds: float) -> str:
    """As in 20ms, 1.5s and 6m0s."""
    if 0 < (milliseconds := math.ceil(1000 * seconds)) < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 1000 * _MINUTE)
    return f"{minutes}m" * bool(minutes) + f"{rest / 1000:g}s"
