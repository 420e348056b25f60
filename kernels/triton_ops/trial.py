"""Tries the libraries' prefill attention against ours, on the device and the shape that will run.

A library is chosen only if it accepts the shape, never waits for the device, agrees with our kernel
when replayed from a graph on new contents, and is faster, the copy out of the pages included.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from splitserve.kernels.ops import Batch, Pages, UnsupportedError
from splitserve.kernels.triton_ops.failures import summary_of
from splitserve.kernels.triton_ops.language import ceil_div
from splitserve.kernels.triton_ops.libraries import AttentionLibrary
from splitserve.kernels.triton_ops.paged_attention import AttentionCall, AttentionShape, Subset
from splitserve.kernels.triton_ops.unpaged_attention import UnpagedAttention

# Attention is a small part of a prompt that is shorter than these.
PROMPTS = 8192, 4096, 2048, 1024
_LEAST_GAIN = 1.03
_TOLERANCE = 0.03  # of a head's norm: well above 16-bit rounding, and below a wrong mask
_REPLAYS = 10


@dataclass(frozen=True, slots=True)
class Choice:
    library: AttentionLibrary | None  # None for our own kernel
    fewest_rows: int  # of a chunk that the library takes
    report: str


def choose(
    ops: UnpagedAttention,
    libraries: Sequence[AttentionLibrary],
    shape: AttentionShape,
    most_rows: int,
) -> Choice:
    """`ops` must serve no other graphs, since the trial's are destroyed."""
    try:
        return _compare(ops, libraries, shape, most_rows)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # torch does not recover from a broken capture or a device fault
        names = ", ".join(library.name for library in libraries)
        raise UnsupportedError(
            f"the trial of our prefill attention against {names} broke ({summary_of(error)}). "
            "Use --kernels triton, which holds no trial."
        ) from error


def _compare(
    ops: UnpagedAttention,
    libraries: Sequence[AttentionLibrary],
    shape: AttentionShape,
    most_rows: int,
) -> Choice:
    prompts = [rows for rows in PROMPTS if rows <= most_rows]

    @cache
    def time_of(library: AttentionLibrary | None, rows: int) -> float:
        call = _random_call(ops, shape, [(0, rows)], plans=True)
        attend = partial(ops.attend_with, library, rows) if library else ops.attend_paged
        return seconds(ops.capture(partial(attend, call)), ops.device)

    def wins(library: AttentionLibrary, rows: int) -> bool:
        return time_of(library, rows) * _LEAST_GAIN < time_of(None, rows)

    faults = {library: fault_of(ops, library, shape) for library in libraries}
    sound = [library for library, fault in faults.items() if not fault]
    best = min(sound, key=lambda library: time_of(library, prompts[0]), default=None)
    won = list(itertools.takewhile(partial(wins, best), prompts)) if best else []
    findings = [f"ours takes {time_of(None, prompts[0]) * 1e6:.0f} µs for {prompts[0]} tokens"] + [
        f"{library.name} {fault or f'takes {time_of(library, prompts[0]) * 1e6:.0f} µs'}"
        for library, fault in faults.items()
    ]
    # Decodes share the step, so a full chunk has somewhat fewer rows than were timed.
    chosen, fewest_rows = (best, won[-1] * 3 // 4) if won else (None, 0)
    verdict = f"{chosen.name}, for chunks of {fewest_rows} tokens or more" if chosen else "ours"
    heads = f"{shape.heads}/{shape.kv_heads} heads of {shape.width}"
    heads += f" in a window of {shape.window}" if shape.window else ""
    report = f"Prefill attention with {heads}: {verdict} ({'; '.join(findings)})"
    return Choice(chosen, fewest_rows, report)


def fault_of(ops: UnpagedAttention, library: AttentionLibrary, shape: AttentionShape) -> str:
    """Why the library cannot be used, or nothing."""
    rows = PROMPTS[-1] // 4
    cached = min(shape.window or 0, PROMPTS[0]) + rows + 3
    call = _random_call(ops, shape, [(rows, 1), (cached, rows + 5), (0, rows), (7, 3)])
    spoiled = call.pages.data if call.pages.scales is None else call.pages.scales
    slot = int(call.subset.batch.slots[2 * rows])  # near the end of the second long chunk
    spoiled[slot // shape.block_size, 0, 1, slot % shape.block_size] = torch.nan
    expected, run = ops.attend_paged(call), partial(ops.attend_with, library, rows, call)
    try:
        run()  # a first call may compile, and wait for that
        with _refusing_to_wait(ops.device):
            run()
    except UnsupportedError:
        raise  # one of our own kernels failed
    except Exception as error:  # a package may refuse a shape, or fail to load, in any way
        return f"fails with {summary_of(error)}"

    row_starts = call.subset.batch.row_starts
    real = row_starts.clone()
    row_starts.zero_()  # steps are captured on padding
    replay = ops.capture(run)
    row_starts.copy_(real)
    agrees = _agree(*(torch.unflatten(x, 1, (shape.heads, -1)) for x in (replay(), expected)))
    return "" if agrees else "disagrees with ours"


def seconds(replay: Callable[[], Tensor], device: torch.device) -> float:
    """The best of three runs, so that another worker on the card does not decide."""
    wait = torch.get_device_module(device).synchronize

    def run() -> float:
        wait(device)
        began = time.perf_counter()
        for _ in range(_REPLAYS):
            replay()
        wait(device)
        return (time.perf_counter() - began) / _REPLAYS

    return min(run() for _ in range(3))


def _agree(actual: Tensor, expected: Tensor) -> bool:
    error, size = (actual - expected).float().norm(dim=2), expected.float().norm(dim=2)
    both_spoiled = actual.isnan().any(dim=2) & size.isnan()
    return bool(((error <= _TOLERANCE * size) | both_spoiled).all())


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _random_call(
    ops: UnpagedAttention, shape: AttentionShape, chunks: list[tuple[int, int]], plans: bool = False
) -> AttentionCall:
    """From each chunk's first position and rows. With `plans`, only a first call makes them."""
    generator, size = torch.Generator(ops.device).manual_seed(0), shape.block_size
    random = partial(
        torch.randn, generator=generator, device=ops.device, dtype=ops.activation_dtype
    )
    counts = [ceil_div(start + rows, size) for start, rows in chunks]
    *table_starts, blocks = itertools.accumulate(counts, initial=0)
    spans = [range(start, start + rows) for start, rows in chunks]
    int32 = partial(torch.tensor, dtype=torch.int32, device=ops.device)
    batch = Batch(
        positions=int32([at for span in spans for at in span]),
        slots=int32([table_starts[n] * size + at for n, span in enumerate(spans) for at in span]),
        row_starts=int32(list(itertools.accumulate(map(len, spans), initial=0))),
        table_starts=int32(table_starts),
        block_table=int32(list(range(blocks))),
        state_sources=int32([-1] * len(spans)),
        state_targets=int32([-1] * sum(map(len, spans))),
        plans={} if plans else None,
    )
    data = random(blocks, shape.kv_heads, shape.planes, size, shape.width).to(shape.page_dtype)
    scales = torch.ones(data.shape[:-1], device=ops.device) if data.itemsize == 1 else None
    queries = random(len(batch.positions), shape.heads * shape.width)
    # A few keys then outweigh the rest, as in a trained model, and a wrong one shows.
    return AttentionCall(queries, Pages(data, scales), Subset(batch), shape, 2 * shape.width**-0.5)
