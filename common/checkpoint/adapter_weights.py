"""An adapter's pairs of factors, under the model's names for the matrices that they change."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.adapter import Adapter, AdapterFiles
from splitserve.common.checkpoint.weights import model_name_of

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_VISION = re.compile(r"(^|\.)(visual|\w*vision\w*|multi_modal_projector|connector)\.")
_AUDIO = re.compile(r"(^|\.)\w*audio\w*\.")
# PEFT saves the base model's two tables too, if either is adapted.
_TABLES = re.compile(r"(lm_head|embed_tokens|embeddings)(\.base_layer)?\.weight$")


class Factors(NamedTuple):
    """The matrix gains `b @ a`. The adapter's scale is in `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]

    def transposed(self) -> "Factors":
        return Factors(self.b.T, self.a.T)


class ExpertMatrix(NamedTuple):
    """One that `transformers` holds as a stack, and PEFT adapts as a whole."""

    stacks: Sequence[str]  # the names that it may have
    parts: Sequence[str]  # the modules of one expert that share out its outputs
    outputs: int
    inputs: int
    interleaved: bool = False  # its two halves' outputs alternate


class AdapterWeights:
    def __init__(
        self, adapter: Adapter, aliases: Iterable[tuple[str, str]], max_rank: int, sees: bool
    ) -> None:
        files, self._max_rank = AdapterFiles.locate(adapter.source), max_rank
        self._config = files.config
        found = _by_module(safetensors.torch.load(files.read(adapter)), sees)
        self._unread: dict[str, tuple[str, Factors]] = {}  # with PEFT's name, and not yet scaled
        for module, factors in found.items():
            name = self._parameter_of(module, found)
            ours = model_name_of(f"{name.removesuffix('.weight')}.weight", aliases)
            self._unread[ours.removesuffix(".weight")] = name, factors
        self._all = dict(self._unread)
        self._unstacked: dict[str, Factors] = {}

    @property
    def unread(self) -> list[str]:
        return list(self._unread)

    def read(self, module: str, outputs: int, inputs: int) -> Factors | None:
        """None if the adapter leaves that matrix as it is."""
        if module not in self._all:
            return self._unstacked.get(module)
        name, (a, b) = self._take(module)
        if (len(b), a.shape[1]) != (outputs, inputs):
            raise self._misfit(name, len(b), a.shape[1], f"{outputs} x {inputs}")
        return self._scaled(name, a, b)

    def unstack(self, prefix: str, count: int, matrices: Sequence[ExpertMatrix]) -> None:
        """Lets the factors of a layer's stacks be read expert by expert.

        Which factor meets the inputs varies with the family and with PEFT's release. A matrix that
        is not square shows it.
        """
        stacks = [
            (matrix, *self._take(prefix + stack))
            for matrix in matrices
            for stack in dict.fromkeys(matrix.stacks)
            if prefix + stack in self._all
        ]
        turned = {len(f.b) != m.outputs for m, _, f in stacks if m.outputs != m.inputs}
        for matrix, name, (a, b) in stacks:
            if not turned:
                raise StartupError(
                    f"it adapts {name}, which is square, so its factors could be either way round. "
                    "Adapt the experts' other matrix too."
                )
            shape = (a.shape[1], len(b)) if any(turned) else (len(b), a.shape[1])
            if shape != (matrix.outputs, matrix.inputs) or len(a) % count:
                raise self._misfit(name, *shape, f"{count} of {matrix.outputs} x {matrix.inputs}")
            each = zip(a.chunk(count), b.view(len(b), -1, count).unbind(2), strict=True)
            for expert, pair in enumerate(each):
                own = self._scaled(name, *pair)
                down, up = own.transposed() if any(turned) else own
                up = torch.cat([up[::2], up[1::2]]) if matrix.interleaved else up
                for part, rows in zip(matrix.parts, up.chunk(len(matrix.parts)), strict=True):
                    self._unstacked[f"{prefix}{expert}.{part}"] = Factors(down, rows)

    def _take(self, module: str) -> tuple[str, Factors]:
        self._unread.pop(module, None)
        return self._all[module]

    def _scaled(self, name: str, a: Tensor, b: Tensor) -> Factors:
        if len(a) > self._max_rank:
            raise StartupError(
                f"{name} has rank {len(a)}. Start the workers with --max-lora-rank {len(a)}."
            )
        return Factors(a.float(), b.float() * self._config.scale(name, len(a)))

    def _misfit(self, name: str, outputs: int, inputs: int, expected: str) -> StartupError:
        base = self._config.base_model_name_or_path
        return StartupError(
            f"it adapts {name} as {outputs} x {inputs}, and this model has {expected}. "
            f"It was made for {f'{base!r:.200}' if base else 'another model'}."
        )

    def _parameter_of(self, module: str, modules: Iterable[str]) -> str:
        """PEFT wraps a module once for each of its parameters that it adapts, the first inmost."""
        plain = module.removesuffix(".base_layer")
        if not plain.endswith(".experts"):
            return f"{module}.weight" if self._config.targets(f"{module}.weight") else module
        names = [f"{plain}.{name}" for name in ("gate_up_proj", "up_proj", "down_proj")]
        if not (targeted := list(filter(self._config.targets, names))):
            return module
        return targeted[-1 if f"{module}.base_layer" in modules else 0]


def _by_module(tensors: dict[str, Tensor], sees: bool) -> dict[str, Factors]:
    """A tower's are left out if it is not loaded, or if training on text left its `b` at zero."""
    found: dict[str, dict[str, Tensor]] = {}
    adapts_head = any(".lm_head.lora_" in name for name in tensors)
    for stored, tensor in tensors.items():
        name = stored.removeprefix("base_model.model.")
        if sees and _VISION.search(name) and ".lora_A." not in name and tensor.float().any():
            raise StartupError(
                f"it changes the vision tower, in {stored}. Merge it into the model, or serve "
                "text alone with --language-model-only."
            )
        if _VISION.search(name) or _AUDIO.search(name) or (adapts_head and _TABLES.search(name)):
            continue
        if not (match := _FACTOR.fullmatch(name)) or tensor.ndim != 2:
            raise StartupError(f"it holds {stored}, and only linear layers' factors are supported.")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise StartupError(f"{stored} holds values that are not finite floats.")
        found.setdefault(match[1], {})[match[2].lower()] = tensor
    for module, pair in found.items():
        if len(pair) != 2 or not 0 < len(pair["a"]) == pair["b"].shape[1]:
            raise StartupError(f"{module} lacks a lora_A and a lora_B of one rank.")
    if not found:
        raise StartupError("it adapts no matrix of the text model.")
    return {module: Factors(**pair) for module, pair in found.items()}
