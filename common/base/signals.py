"""What signals do to a process.

SIGINT stops it at once. SIGTERM lets it drain, once it has something to drain. SIGUSR1 makes it
print what its threads and tasks are doing.
"""

import asyncio
import contextlib
import faulthandler
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import uvloop

# How a supervisor stops a child at once. SIGINT would make a starting Python print a traceback.
STOP_SIGNAL = signal.SIGUSR2

_drains: list[Callable[[], object]] = []


@contextlib.contextmanager
def draining_on_sigterm(begin_drain: Callable[[], object]) -> Iterator[None]:
    """In a process that `run_until_signalled` runs. In any other it has no effect."""
    _drains.append(begin_drain)
    try:
        yield
    finally:
        _drains.remove(begin_drain)


def run_until_signalled(service: Coroutine[Any, Any, None]) -> None:
    # Not `uvloop.run`, whose clean-up waits for threads and for reads that cannot be cancelled.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(service)
    for number in (signal.SIGINT, STOP_SIGNAL):
        loop.add_signal_handler(number, task.cancel)
    loop.add_signal_handler(signal.SIGTERM, lambda: _drains[-1]() if _drains else task.cancel())
    # The threads are dumped first, and from C, so that it works while the interpreter is stuck.
    faulthandler.unregister(signal.SIGUSR1)
    loop.add_signal_handler(signal.SIGUSR1, _dump_tasks)
    faulthandler.register(signal.SIGUSR1, chain=True)
    with contextlib.suppress(asyncio.CancelledError):
        loop.run_until_complete(task)


def _dump_tasks() -> None:
    lines = []
    for task in asyncio.all_tasks():
        lines.append(f"Task {task.get_name()} (most recent call last):")
        # `print_stack` would show only the outermost frame of a task that is waiting.
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
            awaited = awaited.cr_await
    print("\n".join(lines), file=sys.stderr, flush=True)
