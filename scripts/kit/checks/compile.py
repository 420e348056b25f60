"""Fills Triton's cache with what a timed check will need, beside others that do the same."""

import sys
import tempfile
from pathlib import Path

from kit.checks.models import model_config, save
from splitserve.bench import kernels
from splitserve.common.engine.loading import load_engine
from splitserve.common.settings import EngineSettings


def main(device: str, model: str, step_size: str = "default") -> None:
    if model == "ops":
        kernels.main(device, quick=device == "cpu")
        return
    with tempfile.TemporaryDirectory() as folder:
        save(model_config(model, device) | {"num_hidden_layers": 2}, Path(folder))
        settings = {"model": folder, "device": device, "load_format": "random", "threads": 1}
        sizes = {} if step_size == "default" else {"max_batch_tokens": int(step_size)}
        load_engine(EngineSettings.model_validate(settings | sizes | {"kv_cache_gb": 0.25}))


if __name__ == "__main__":
    main(*sys.argv[1:])
