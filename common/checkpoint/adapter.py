"""Finds a PEFT LoRA adapter's files, reads its config, and tells adapters apart by content."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import xxhash
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import check_weights_file, read_json
from splitserve.common.checkpoint.header import read_header
from splitserve.common.checkpoint.refusals import ADAPTER_CONFIG
from splitserve.common.checkpoint.stores import is_url

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 8 << 30  # a rank reads the whole file into its memory

# These say how it was trained, or which modules its tensors name anyway.
_OF_NO_EFFECT = {
    "auto_mapping", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out",
    "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout",
    "megatron_config", "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "runtime_config", "target_modules", "unsloth_fixed",
}  # fmt: skip
# Any other way to initialise, such as PiSSA, also changes the base model's weights.
_TAKEN: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}


@dataclass(frozen=True, slots=True)
class Adapter:
    """It travels with a request, so any worker can load it unaided."""

    digest: bytes  # of its files' contents
    source: str  # an absolute folder, or REPO@COMMIT


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(rf"(.*\.)?({pattern})")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return pattern


class AdapterConfig(BaseModel, frozen=True):
    base_model_name_or_path: str | None = None
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[Annotated[str, AfterValidator(_check_pattern)], FiniteFloat] | None = None
    use_rslora: bool = False
    target_parameters: list[str] | None = None
    peft_type: Annotated[str, Field(exclude=True)]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A key that is unknown may change the computation, so it must ask for nothing."""
        values: dict[str, Any] = read_json(path := folder / ADAPTER_CONFIG)
        for key, value in values.items():
            is_known = key in _OF_NO_EFFECT or (key in cls.model_fields and key not in _TAKEN)
            if value and not is_known and value not in _TAKEN.get(key, ()):
                raise StartupError(
                    f"{path} sets {key!r:.60} to {value!r:.100}, which is not supported. Merge the "
                    "adapter into its base model with peft's merge_and_unload, and serve that."
                )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            raise StartupError(f"{path}, {first['loc'][0]}: {first['msg']}.") from None

    def scale(self, name: str, rank: int) -> float:
        """Of the module or the parameter that PEFT knows by that name."""
        patterns = (self.alpha_pattern or {}).items()
        found = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name))
        return float(next(found, self.lora_alpha) / rank ** (0.5 if self.use_rslora else 1))

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters or ())


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    source: str
    config: AdapterConfig
    weights: Path

    @classmethod
    def locate(cls, source: str) -> Self:
        """Takes a folder or REPO[@REVISION], and downloads the latter."""
        # `Path.expanduser` would raise for an unknown user.
        if (folder := Path(os.path.expanduser(source))).is_dir():  # noqa: PTH111
            source = str(folder := folder.resolve())
        elif is_url(source) or source.startswith((".", "/", "~")) or source.count("/") != 1:
            raise StartupError(f"{source} is neither a folder nor a hub id.")
        else:
            from splitserve.common.checkpoint import hub  # it is slow to import

            repo, _, revision = source.partition("@")
            files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
            folder = hub.download_snapshot(repo, revision or None, files)
            source = f"{repo}@{folder.name}"
        if not (folder / ADAPTER_CONFIG).is_file():
            raise StartupError(f"{source} has no {ADAPTER_CONFIG}. Use a folder that peft saved.")
        config = AdapterConfig.read(folder)
        if not (weights := folder / ADAPTER_WEIGHTS).is_file():
            raise StartupError(
                f"{source} has no {ADAPTER_WEIGHTS}. Save it with safe_serialization=True, as "
                "pickled weights could run code as they load."
            )
        if weights.stat().st_size > MAX_ADAPTER_BYTES:
            raise StartupError(f"{weights} has over {MAX_ADAPTER_BYTES >> 30} GiB.")
        check_weights_file(weights)
        return cls(source, config, weights)

    def identify(self) -> Adapter:
        with self.weights.open("rb") as file:
            content = hashlib.file_digest(file, xxhash.xxh3_128)
        return Adapter(self._digest(content.digest()), self.source)

    def read(self, expected: Adapter) -> bytes:
        """The very bytes that were checked, even if a trainer is writing over the file."""
        if (
            self._digest(xxhash.xxh3_128_digest(data := self.weights.read_bytes()))
            != expected.digest
        ):
            raise StartupError(f"{self.source} has changed since it was added. Load it again.")
        return data

    def outline(self) -> bytes:
        """Equal between adapters that fit the same models."""
        with self.weights.open("rb") as file:
            entries = read_header(file, self.weights.stat().st_size, self.weights)
        shapes = sorted((name, entry.dtype, entry.shape) for name, entry in entries.items())
        return hashlib.sha256(json.dumps([self.config.target_parameters, shapes]).encode()).digest()

    def _digest(self, weights: bytes) -> bytes:
        config = self.config.model_dump_json(exclude={"base_model_name_or_path"})
        return hashlib.sha256(weights + config.encode()).digest()
