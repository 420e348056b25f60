"""Fills Triton's cache with what a timed check will need, beside others that do the same."""

import sys
import tempfile
from pathlib import Path

from kit.checks.models import model_config, save
from splitserve.bench import kernels
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine


def main(device: str, model: str, quantize: str = "none") -> None:
    if model == "ops":
        kernels.main(device, quick=device == "cpu")
        return
    with tempfile.TemporaryDirectory() as folder:
        save(model_config(model, device) | {"num_hidden_layers": 2}, Path(folder))
        settings = {"model": folder, "device": device, "load_format": "random", "threads": 1}
        load_engine(
            EngineSettings.model_validate(settings | {"kv_cache_gb": 0.25, "quantize": quantize})
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
