"""Records a rank's steps: those that were picked as Perfetto traces, and all as NVTX ranges."""

import json
import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

from splitserve.common.device.device import Device
from splitserve.common.runner.phases import ProfiledStep
from splitserve.common.scheduler.step import StepSize
from splitserve.kernels.library import OP_PREFIX, naming_ops

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_UNRECORDED = nullcontext()
_LISTED_OPS = 20


class StepRecorder:
    """A profiler that fails costs its trace, and never the step."""

    def __init__(self, device: Device, rank: int = 0) -> None:
        self._device = device
        self._rank = rank
        self._has_started = False
        self._capture = ""
        self._phases: dict[str, tuple[list[Json], list[Json]]] = {}  # events and batches

    def step(self, size: StepSize, profiled: ProfiledStep | None) -> AbstractContextManager[object]:
        """Call it on the event loop, and enter the result on the compute thread."""
        if profiled is None:
            return _nvtx_range(size) if self._device.is_gpu else _UNRECORDED
        if not self._has_started:
            self._has_started = True
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints lines for each step
            # It prints an error unless it first runs on the thread that imported torch.
            with _only_warning(profiled), self._profiler("cpu"):
                pass
        return self._recording(size, profiled)

    @contextmanager
    def _recording(self, size: StepSize, profiled: ProfiledStep) -> Iterator[None]:
        """The phases come in any order and only one profiler can run, so each step has its own."""
        with ExitStack() as running:
            profiler = None
            with _only_warning(profiled):
                profiler = running.enter_context(self._profiler(self._device.where.type))
            started = time.perf_counter()
            with self.step(size, None), naming_ops(), record_function(f"step: {profiled.phase}"):
                yield
                self._device.fence()()
            seconds = time.perf_counter() - started
            with _only_warning(profiled):
                running.close()
                if profiler is not None:
                    self._save(profiled, profiler, seconds)

    @staticmethod
    def _profiler(device: str) -> AbstractContextManager[Any]:
        # `torch.profiler` wraps this, and would stall a step for a second to import the compiler.
        return profile(use_kineto=True, use_device=None if device == "cpu" else device)

    def _save(self, profiled: ProfiledStep, profiler: Any, seconds: float) -> None:
        """After every step, since the load may never bring the rest."""
        if profiled.folder != self._capture:
            self._capture, self._phases = profiled.folder, {}
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profiler.export_chrome_trace(file.name)
            trace = json.loads(Path(file.name).read_bytes())
        events, batches = self._phases.setdefault(profiled.phase, ([], []))
        events += trace["traceEvents"]
        batches.append(_describe(profiled, trace["traceEvents"], seconds))
        folder = Path(profiled.folder, profiled.phase, f"rank{self._rank}")
        folder.mkdir(parents=True, exist_ok=True)
        _replace(folder / "trace.json", json.dumps(trace | {"traceEvents": events}))
        _replace(folder / "batches.json", json.dumps(batches, indent=1))
        if profiled.is_last:
            del self._phases[profiled.phase]
            logger.info("Profiled %d steps into %s", len(batches), folder)


def _nvtx_range(size: StepSize) -> AbstractContextManager[object]:
    name = f"step: {size.tokens} tokens, {size.prefills} prefills, {size.decodes} decodes"
    scope: AbstractContextManager[object] = torch.cuda.nvtx.range(name)
    return scope


@contextmanager
def _only_warning(profiled: ProfiledStep) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        logger.warning("A %s step is missing from %s: %s", profiled.phase, profiled.folder, error)


def _describe(profiled: ProfiledStep, events: list[Json], seconds: float) -> Json:
    kernels = [e for e in events if e.get("cat") == "kernel" or e["name"].startswith(OP_PREFIX)]
    microseconds = Counter[str]()
    for event in kernels or [event for event in events if event.get("cat") == "cpu_op"]:
        microseconds[event["name"]] += event["dur"]
    prefill, decode = profiled.prefill_tokens, profiled.decode_tokens
    return {
        "prefill_tokens": prefill,
        "decode_tokens": decode,
        "prefill_share": prefill / (prefill + decode),
        "ms": round(1000 * seconds, 3),
        "kernels_ms": {n: round(us / 1000, 3) for n, us in microseconds.most_common(_LISTED_OPS)},
        "sequences": list(map(asdict, profiled.rows)),
    }


def _replace(path: Path, text: str) -> None:
    """So that nobody opens half a file."""
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
