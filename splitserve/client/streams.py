"""A request that is under way."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Self

from splitserve.client.record import Record
from splitserve.client.results import Delta, Event, Result
from splitserve.common.base.errors import RequestError
from splitserve.protos.v1.inference_pb2 import GenerateResponse

# Adds a request's messages to the record, from any thread. Cancelling it cancels the request.
Source = Callable[[Record], Coroutine[Any, Any, None]]


class Stream:
    """Iterate over it for deltas. Leaving its `with` block cancels what is left."""

    def __init__(self, responses: Iterator[GenerateResponse], cancel: Callable[[], object]) -> None:
        self._record = Record()
        self._responses = responses
        self._cancel = cancel

    @property
    def events(self) -> list[Event]:
        return list(self._record.events)

    def result(self) -> Result:
        """Waits for the rest. After `cancel` it is what had arrived."""
        for _ in self:
            pass
        return self._record.end()

    def cancel(self) -> None:
        """From any thread."""
        self._record.end(cancelled=True)
        self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        record, seen = self._record, len(self._record.deltas)
        try:
            if record.result is None:
                record.add(next(self._responses))
        except StopIteration:
            pass
        except RequestError as error:
            record.end(error)
        except BaseException:  # such as Ctrl-C
            self.cancel()
            raise
        if len(record.deltas) > seen:
            return record.deltas[seen]
        raise record.end().error or StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream:
    """As `Stream`, but the request goes on whether or not anyone iterates."""

    future: asyncio.Future[Result]
    """Cancelling it cancels the request."""

    def __init__(self, source: Source) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._record = Record(self._wake)
        self._seen = 0
        self._work = self._loop.create_task(source(self._record))
        self._work.add_done_callback(self._settle)
        self.future = self._loop.create_future()
        self.future.add_done_callback(lambda _: self._work.cancel())

    @property
    def events(self) -> list[Event]:
        return list(self._record.events)

    async def result(self) -> Result:
        """Waits for the rest. After `cancel` it is what had arrived."""
        return await self.future

    def cancel(self) -> None:
        self._work.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while self._seen == len(self._record.deltas):
            if self._record.result is not None:
                if not self.future.cancelled():
                    self.future.result()  # raises the request's error
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        self._seen += 1
        return self._record.deltas[self._seen - 1]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await asyncio.wait([self._work])

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def _settle(self, work: asyncio.Task[None]) -> None:
        error = None if work.cancelled() else work.exception()
        if error is not None and not isinstance(error, RequestError):
            cause, error = error, RequestError(f"the request failed: {error!r}")
            error.__cause__ = cause
        result = self._record.end(error, work.cancelled())
        self._changed.set()
        if self.future.cancelled():
            return
        if result.error:
            self.future.set_exception(result.error)
        else:
            self.future.set_result(result)
