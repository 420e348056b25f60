"""Runs any number of prompts through the engine, a window of them at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, cast

from tqdm.auto import tqdm

from splitserve.client.record import Record
from splitserve.client.requests import Call
from splitserve.client.results import Result
from splitserve.common.base.errors import RequestError
from splitserve.offline.thread import EngineThread


class BatchRunner:
    def __init__(self, thread: EngineThread, window: int, progress: bool) -> None:
        self._thread = thread
        self._window = window
        self._progress = progress
        self._open: dict[Future[None], tuple[int, Record]] = {}
        self._ended = SimpleQueue[Future[None]]()  # a part of the open ones

    def run(self, inputs: Sequence[Any], call_for: Callable[[Any], Call]) -> list[Result]:
        """Whatever interrupts it, as Ctrl-C does, cancels the prompts that are open."""
        self._thread.check_running()
        results: dict[int, Result] = {}
        started = tokens = failed = 0
        with tqdm(total=len(inputs), unit=" prompts", disable=not self._progress) as bar:
            try:
                while len(results) < len(inputs):
                    while started < len(inputs) and len(self._open) < self._window:
                        self._start(started, inputs[started], call_for)
                        started += 1
                    number, result = self._next_result()
                    results[number] = result
                    tokens += sum(len(choice.token_ids) for choice in result.choices)
                    failed += result.error is not None
                    bar.set_postfix_str(f"{tokens} tokens, {failed} failed", refresh=False)
                    bar.update()
            finally:
                for future in self._open:
                    future.cancel()
        return [results[number] for number in range(len(inputs))]

    def _start(self, number: int, given: Any, call_for: Callable[[Any], Call]) -> None:
        record = Record()
        try:
            call = call_for(given)
            future = self._thread.submit(lambda engine: engine.generate(call, record))
        except RequestError as error:
            future = Future()
            future.set_exception(error)
        self._open[future] = number, record
        future.add_done_callback(self._ended.put)

    def _next_result(self) -> tuple[int, Result]:
        future = self._ended.get()
        number, record = self._open.pop(future)
        return number, record.end(cast(RequestError | None, future.exception()))
