"""The ways in which a checkpoint may store its matrices, with a file for each.

To add one, subclass `WeightFormat` or `SchemeFormat`, and list it in `WEIGHT_FORMATS`. `up` reads
configs too, so a format imports no torch: it calls the methods of the tensors that it is handed.
"""

from typing import Any

from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.quantisation_files import DESCRIBED_IN
from splitserve.common.checkpoint.refusals import unsupported_quantisation
from splitserve.common.checkpoint.weight_formats.awq import Awq
from splitserve.common.checkpoint.weight_formats.base import WeightFormat
from splitserve.common.checkpoint.weight_formats.compressed_tensors import CompressedTensors
from splitserve.common.checkpoint.weight_formats.fp8 import Fp8
from splitserve.common.checkpoint.weight_formats.gguf import Gguf
from splitserve.common.checkpoint.weight_formats.gptq import Gptq
from splitserve.common.checkpoint.weight_formats.modelopt import ModelOpt
from splitserve.common.checkpoint.weight_formats.mxfp4 import Mxfp4

__all__ = ["QUANTISATION_KEYS", "WEIGHT_FORMATS", "WeightFormat", "read_weight_format"]

QUANTISATION_KEYS = "quantization", "quantization_config", "compression_config"
_KEYS_BESIDE = ("expert_dtype",)  # that describe the format from the top of config.json

WEIGHT_FORMATS: list[type[WeightFormat]] = [
    Awq,
    CompressedTensors,
    Fp8,
    Gguf,
    Gptq,
    ModelOpt,
    Mxfp4,
]


def read_weight_format(config: dict[str, Any]) -> WeightFormat:
    """The one that config.json declares. Refuses any other by name."""
    found = WeightFormat()
    for key in QUANTISATION_KEYS:
        if details := config.get(key):
            details = details if isinstance(details, dict) else {}
            where = f"the {key} in {details.get(DESCRIBED_IN, 'config.json')!s:.80}"
            kind = next((kind for kind in WEIGHT_FORMATS if kind.is_declared(key, details)), None)
            if kind is None:
                raise unsupported_quantisation(key, details, where)
            beside = {name: config[name] for name in _KEYS_BESIDE if config.get(name)}
            found = parse_config(kind, beside | details, where)
    return found
