"""Runs steps on padding alone, which compiles and captures what real ones will need."""

import gc
import logging
import time

from splitserve.common.base.errors import StartupError
from splitserve.common.runner.runner import Runner
from splitserve.common.runner.shapes import Shape
from splitserve.common.sampling.params import MAX_LOGPROBS, SamplingParams
from splitserve.common.sampling.sampler import PendingSamples
from splitserve.common.sampling.state import Draw
from splitserve.common.telemetry.progress import SECONDS_BETWEEN_LINES
from splitserve.kernels.ops import Ops, UnsupportedError

logger = logging.getLogger(__name__)

_DEAREST = SamplingParams(
    max_tokens=1,
    top_k=2,
    top_p=0.5,
    min_p=0.1,
    logprobs=MAX_LOGPROBS,
    logprobs_mode="processed_logprobs",
)


def warm_up(runner: Runner, ops: Ops, shapes: list[Shape], report: bool = False) -> None:
    task, next_line = "Capturing CUDA graphs" if runner.config.captured else "Compiling", 0.0
    gc.disable()  # a graph that is destroyed during a capture would break it
    try:
        for done, shape in enumerate(shapes):
            if report and time.monotonic() >= next_line:
                logger.info("%s: %d of %d", task, done, len(shapes))
                next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            if rows := len(logits := runner.run_at(shape, [])):  # only a leader has any
                PendingSamples(
                    ops, runner.device, logits, [Draw(_DEAREST, 0)] * rows, runner.config.routes
                )
    except UnsupportedError as error:
        raise StartupError(str(error)) from None
    finally:
        gc.enable()
    runner.device.fence()()
