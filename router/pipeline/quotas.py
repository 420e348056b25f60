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
# A router that dies leaves all its streams to resume at once, so resumes have deeper buckets.
_RESUME_MINUTES = 10


@dataclass(slots=True)
class _Bucket:
    """The limit for a minute is given each time, since it may change."""

    minutes: int = 1  # worth that it holds
    used: float = 0
    at: float = 0

    def level(self, limit: int, now: float) -> float:
        self.used, self.at = max(0, self.used - (now - self.at) * limit / _MINUTE), now
        return self.used

    def require(self, amount: int, limit: int, now: float, unit: str) -> None:
        """More than it holds needs a full bucket."""
        size = self.minutes * limit
        if (lacking := self.level(limit, now) + min(amount, size) - size) > 0:
            reached = f"{limit} {unit} a minute ({unit}_per_minute)"
            raise RateLimitError(reached, lacking * _MINUTE / limit)

    def take(self, amount: int, limit: int, now: float) -> None:
        self.used = self.level(limit, now) + amount


@dataclass(slots=True)
class _Account:
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    resumes: _Bucket = field(default_factory=lambda: _Bucket(_RESUME_MINUTES))
    resumed_tokens: _Bucket = field(default_factory=lambda: _Bucket(_RESUME_MINUTES))
    open: int = 0


@dataclass(slots=True)
class Charge:
    """What one request takes of its tenant's tokens."""

    _tokens: _Bucket  # that admit it, and pay for all of it
    _new_tokens: _Bucket | None  # that also pay for what a resumed one adds to its reply
    _limit: int | None
    _clock: Callable[[], float]
    _refundable: int = 0  # until there is a reply

    def add_prompt(self, tokens: int) -> None:
        if self._limit:
            self._tokens.require(tokens, self._limit, now := self._clock(), "tokens")
            self._tokens.take(tokens, self._limit, now)
            self._refundable = tokens

    def add_output(self, tokens: int, is_replayed: bool = False) -> None:
        """A reply is never cut short. It may leave a debt, for which later requests wait."""
        if self._limit:
            self._tokens.take(tokens, self._limit, now := self._clock())
            if self._new_tokens and not is_replayed:
                self._new_tokens.take(tokens, self._limit, now)
            self._refundable = 0

    def refund(self) -> None:
        self._tokens.used -= self._refundable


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
        requests = account.resumes if is_resumed else account.requests
        tokens = account.resumed_tokens if is_resumed else account.tokens
        if tenant.tokens_per_minute:
            tokens.require(1, tenant.tokens_per_minute, now, "tokens")
        if tenant.requests_per_minute:
            requests.require(1, tenant.requests_per_minute, now, "requests")
            requests.used += 1
        new_tokens = account.tokens if is_resumed else None
        charge = Charge(tokens, new_tokens, tenant.tokens_per_minute, self._clock)
        account.open += 1
        try:
            yield charge
        except (OverloadedError, UnavailableError):
            charge.refund()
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
