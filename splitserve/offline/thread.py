"""The engine's own thread.

Its event loop is not the caller's, so the caller may have one or not, and may block for as long as
it likes while steps and the ranks' heartbeats go on.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from splitserve.common.base.errors import FatalError, RequestError, StartupError, UnavailableError
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.device.gpu_memory import release_unused
from splitserve.offline.engine import LocalEngine, running_engine
from splitserve.router.core.settings import ServingSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSED = "the engine is closed"
_STOP_SECONDS = 10


class EngineThread:
    def __init__(self, settings: WorkerSettings, serving: ServingSettings) -> None:
        self.engine: LocalEngine | None = None
        self.loaded = Future[int]()  # the requests that the engine holds at once
        self.loaded.set_running_or_notify_cancel()  # so that one who stops waiting cannot cancel it
        self._stopped: str | None = None  # and why
        self._lock = threading.RLock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Abandonable())
        self._serving = self._loop.create_task(self._serve(settings, serving))
        self._thread = threading.Thread(target=self._run, name="splitserve", daemon=True)
        self._thread.start()

    def check_running(self) -> None:
        if self._stopped:
            raise UnavailableError(self._stopped)

    def submit(self, work: Callable[[LocalEngine], Awaitable[T]]) -> Future[T]:
        """Cancelling the future cancels the work. It fails with `RequestError` only."""
        with self._lock:
            self.check_running()
            return asyncio.run_coroutine_threadsafe(self._call(work), self._loop)

    def close(self) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = _CLOSED
                self._loop.call_soon_threadsafe(self._serving.cancel)
        if threading.current_thread() is not self._thread:  # a finaliser may run on any
            self._thread.join(3 * _STOP_SECONDS)

    async def _serve(self, settings: WorkerSettings, serving: ServingSettings) -> None:
        async with running_engine(settings, serving) as self.engine:
            self.loaded.set_result(self.engine.places)
            await self._loop.create_future()

    async def _call(self, work: Callable[[LocalEngine], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            if not self.loaded.done():
                await asyncio.wrap_future(self.loaded)
            self.check_running()
            assert self.engine is not None
            return await work(self.engine)
        except asyncio.CancelledError:
            if not self._stopped:
                raise
            failure: RequestError = UnavailableError(self._stopped)
        except RequestError as error:
            failure = error
        except StartupError as error:
            failure = UnavailableError(f"the engine did not start: {error}")
        except Exception as error:
            logger.exception("A request failed unexpectedly")
            failure = RequestError(f"the request failed: {error!r}")
        finally:
            self._calls.discard(task)
        # The error may be kept in a result, and its frames would keep the weights alive.
        failure.__context__ = failure.__cause__ = None
        raise failure.with_traceback(None)

    def _run(self) -> None:
        self._serve_until_stopped()
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._end_calls())
        del self._serving
        self.engine = None
        release_unused()

    def _serve_until_stopped(self) -> None:
        cause = _CLOSED
        try:
            self._loop.run_until_complete(self._serving)
        except asyncio.CancelledError:
            pass
        except FatalError as error:
            cause = str(error)
        except Exception as error:
            logger.exception("The engine stopped after an unexpected error")
            cause = repr(error)
        with self._lock:
            self._stopped = self._stopped or f"the engine has stopped: {cause}"
        if not self.loaded.done():
            self.loaded.set_exception(StartupError(cause))

    async def _end_calls(self) -> None:
        await asyncio.sleep(0)  # for those that were submitted at the last moment
        for task in self._calls:
            task.cancel()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_STOP_SECONDS)


class _Abandonable(ThreadPoolExecutor):
    """For loading, which cannot be interrupted. Python's exit would wait for a pool's threads."""

    def submit(self, work: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        future = Future[T]()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(work(*args, **options))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="load", daemon=True).start()
        return future
