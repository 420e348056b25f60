"""A UCX worker and the one thread that drives it.

UCXX's own drivers will not do: its thread needs a GPU, and the others copy on the event loop.
"""

import atexit
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

logger = logging.getLogger(__name__)

Job = Iterator[None]  # it yields whenever it has to wait

_IDLE_SECONDS = 0.5  # UCX finds dead peers only while it is driven
_BUSY_SECONDS = 0.005
_BRIEF_SECONDS = 0.0001


class UcxWorker:
    def __init__(self, on_start: Callable[[], None], on_message: Callable[[Any], None]) -> None:
        """`on_message` is given each message's probe, on the thread, and must receive it."""
        os.environ.setdefault("UCXPY_LOG_LEVEL", "ERROR")
        # UCXX would set this only after UCX has read it, and UCX would warn.
        os.environ.setdefault("UCX_MEMTYPE_CACHE", "n")
        # Without it, endpoints that notice a dead peer cannot use shared memory.
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
        from ucxx._lib import libucxx
        from ucxx._lib.arr import Array

        self.array, self.tag, self._ucxx = Array, libucxx.UCXXTag, libucxx
        features = libucxx.Feature.TAG, libucxx.Feature.WAKEUP
        self.native = libucxx.UCXWorker(libucxx.UCXContext({}, features))
        self.native.init_blocking_progress_mode()
        self.address: bytes = self.native.address.tobytes()
        self._endpoints: dict[bytes, Any] = {}
        self._on_message = on_message
        self._jobs: deque[tuple[Job, Future[None]]] = deque()  # each has a caller that waits
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, args=[on_start], name="ucx", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def start(self, job: Job) -> Future[None]:
        """It cannot be cancelled."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.append((job, future))
        self.wake()
        return future

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def endpoint(self, address: bytes) -> Any:
        """For jobs."""
        if address not in self._endpoints or not self._endpoints[address].alive:
            peer = self._ucxx.UCXAddress.create_from_buffer(address)
            self._endpoints[address] = self.native.create_endpoint_from_worker_address(peer, True)
        return self._endpoints[address]

    def disconnect(self) -> Job:
        """Fails every send that is under way."""
        while self._endpoints:
            self._endpoints.popitem()[1].close_blocking()
            yield

    def _run(self, on_start: Callable[[], None]) -> None:
        try:
            on_start()
            events = select.poll()
            for descriptor in (self.native.epoll_file_descriptor, self._bell):
                events.register(descriptor, select.POLLIN)
            while not self._is_stopping:
                self._turn()
                if not self.native.arm():
                    time.sleep(_BRIEF_SECONDS)  # it has work, but that may be waiting for a peer
                    continue
                ready = events.poll(1000 * (_BUSY_SECONDS if self._jobs else _IDLE_SECONDS))
                if any(descriptor == self._bell for descriptor, _ in ready):
                    os.eventfd_read(self._bell)
                if not ready:
                    self._endpoints = {at: end for at, end in self._endpoints.items() if end.alive}
        except BaseException:
            logger.exception("Exiting, as UCX can no longer be driven")
            os._exit(1)

    def _turn(self) -> None:
        self._step_jobs()
        anything = self.tag(0), self._ucxx.UCXXTagMask(0)
        self.native.progress()
        # Progress comes before the last probe, or a message could lie unseen while we sleep.
        while (probe := self.native.tag_probe(*anything, remove=True)).matched:
            self._on_message(probe)
            self.native.progress()
        self._step_jobs()

    def _step_jobs(self) -> None:
        for _ in range(len(self._jobs)):
            job, future = self._jobs.popleft()
            try:
                next(job)
                self._jobs.append((job, future))
            except StopIteration:
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    def _stop(self) -> None:
        self._is_stopping = True
        self.wake()
        self._thread.join(1)
