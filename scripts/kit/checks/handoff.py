"""Times the reads of a handoff between two workers on one device, against a raw copy.

The model has an 8B's cache and narrow matrices. A prompt is computed in one step, so that nothing
else uses the device while its pages move.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from kit.checks.ceilings import copy_seconds
from kit.checks.models import NARROW, model_config, save
from kit.results import report
from kit.runner import SKIPPED
from splitserve.common.base.extras import has_extra
from splitserve.common.sampling.params import SamplingParams
from tests.support.engines import random_prompt
from tests.support.workers import Workers, assert_all_handed_off

_TOKENS = {"cuda": 8192, "cpu": 256}  # on a GPU, 1 GiB
_CACHE_GIB = {"cuda": 4, "cpu": 0.1}
_ROUNDS = 5
_TARGET_PERCENT = 80


def main(device: str, transport: str, *conversion: str) -> int:
    if transport == "ucx" and not has_extra("ucx"):
        print("The ucx extra is too large for the kit, and the host does not have it.")
        return SKIPPED
    tokens, reads = _TOKENS[device], []
    flags = f"--device={device} --transport={transport} --load-format=random --no-cuda-graphs"
    flags += f" --kv-cache-gb={_CACHE_GIB[device]} --max-running=1 --peer-timeout=60"
    config = model_config("8b", device) | NARROW
    with (
        tempfile.TemporaryDirectory() as folder,
        Workers(save(config, Path(folder)), flags) as start,
    ):
        prefill = start("prefill", f"--max-batch-tokens={tokens}")
        decode = start("decode", " ".join(conversion))
        for seed in range(1 + _ROUNDS):
            before = decode.describe().totals.read_seconds[transport]
            replies = decode.generate([(random_prompt(seed, tokens), SamplingParams(2))], prefill)
            assert_all_handed_off(replies, transport)
            reads.append(decode.describe().totals.read_seconds[transport] - before)
    size = replies[0].route.transferred_bytes
    seconds, raw = statistics.median(reads[1:]), copy_seconds(device, size)
    report("MiB", round(size / 2**20, 1))
    report("ms for the first, which connects", round(1000 * reads[0], 2))
    report("GB/s", round(size / seconds / 1e9, 2))
    report("a raw copy, GB/s", round(size / raw / 1e9, 2))
    percent, target = 100 * raw / seconds, "" if conversion else f"{_TARGET_PERCENT} or more"
    met = percent >= _TARGET_PERCENT if device == "cuda" else None
    report("% of a raw copy", round(percent, 2), target, met)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
