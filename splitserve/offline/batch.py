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


def run_batch(
    thread: EngineThread, inputs: Sequence[Any], call_for: Callable[[Any], Call], progress: bool
) -> list[Result]:
    """Whatever interrupts it, as Ctrl-C does, cancels the prompts that are running."""
    thread.check_running()
    window, results = thread.loaded.result(), dict[int, Result]()
    running: dict[Future[None], tuple[int, Record]] = {}
    ended = SimpleQueue[Future[None]]()  # a part of the running ones
    started = tokens = failed = 0
    with tqdm(total=len(inputs), unit=" prompts", disable=not progress) as bar:
        try:
            while len(results) < len(inputs):
                while started < len(inputs) and len(running) < window:
                    future = _submit(thread, inputs[started], call_for, record := Record())
                    running[future] = started, record
                    future.add_done_callback(ended.put)
                    started += 1
                number, record = running.pop(future := ended.get())
                result = results[number] = record.end(cast(RequestError | None, future.exception()))
                tokens += sum(len(choice.token_ids) for choice in result.choices)
                failed += result.error is not None
                bar.set_postfix_str(f"{tokens} tokens, {failed} failed", refresh=False)
                bar.update()
        finally:
            for future in running:
                future.cancel()
    return [results[number] for number in range(len(inputs))]


def _submit(
    thread: EngineThread, given: Any, call_for: Callable[[Any], Call], record: Record
) -> Future[None]:
    try:
        call = call_for(given)
        return thread.submit(lambda engine: engine.generate(call, record))
    except RequestError as error:
        refused = Future[None]()
        refused.set_exception(error)
        return refused
