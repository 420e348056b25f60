"""Records in Redis or Valkey, which several routers share. Its `maxmemory` bounds them."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import AuthenticationError, RedisError

from splitserve.common.base.errors import StartupError, UnavailableError
from splitserve.router.api.responses.storage import Record, Storage

logger = logging.getLogger(__name__)

_CONNECTIONS = 32
_CALL_SECONDS = 3
_QUIET_SECONDS = 60


class RedisStorage(Storage):
    def __init__(self, url: str, seconds: int) -> None:
        try:
            url = re.sub("^valkey", "redis", url)
            pool: Any = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS)
            pool.make_connection()  # which opens nothing, and fails on an unknown option
        except (ValueError, TypeError, RedisError):  # whose message may show the password
            raise StartupError(
                "--response-store is not a URL such as redis://:PASSWORD@HOST:6379/0. Its scheme "
                "may be redis, rediss, valkey, valkeys or unix. Percent-encode the password."
            ) from None
        self._redis: Any = Redis.from_pool(pool)
        self._seconds = seconds
        self._quiet_until = 0.0

    async def open(self) -> None:
        """A server that is merely down does not keep the router from serving."""
        with suppress(UnavailableError):
            async with self._calling():
                try:
                    await self._redis.ping()
                except AuthenticationError:
                    raise StartupError(
                        "--response-store refuses the user name or the password in its URL."
                    ) from None

    async def close(self) -> None:
        await self._redis.aclose()

    async def put(self, key: str, record: Record) -> bool:
        async with self._calling(), self._redis.pipeline(transaction=True) as transaction:
            await transaction.hset(key, mapping=record).expire(key, self._seconds).execute()
        return True

    async def get(self, key: str, part: str) -> bytes | None:
        async with self._calling():
            found: bytes | None = await self._redis.hget(key, part)
        return found

    async def delete(self, key: str) -> bool:
        async with self._calling():
            return bool(await self._redis.delete(key))

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                yield
        except (RedisError, OSError) as error:
            if time.monotonic() >= self._quiet_until:  # or each request would add a line
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                # A failed command's message quotes it, and so a user's text.
                cause = str(error).rpartition("caused error: ")[2] or "no answer in time"
                logger.warning("The response store is unavailable: %.200s", cause)
            raise UnavailableError("the response store is unavailable") from None
