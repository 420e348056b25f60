"""The ways to draft with a model, and whether one fits the target. It reads configs alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, PoolLayout, cache_layout, pools_of
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings
from splitserve.common.scheduler.sizing import cache_layouts, kv_dtype, weight_dtype
from splitserve.common.spec.families.eagle3 import read_eagle_spec
from splitserve.common.spec.families.mtp import read_mtp_spec
from splitserve.common.spec.model import HIDDEN_STATES, DraftSpec, ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Partition

POOL_PREFIX = "draft_"  # before the names of a drafter's own pools
_WIDEST_PAGE = 256


class Method(NamedTuple):
    read_spec: Callable[[dict[str, Any], ModelSpec], DraftSpec]  # from its config and the target
    head: str = ""  # a class like `EagleHead`, by name as it needs torch. Default: a `Decoder`


def _read_draft_model(config: dict[str, Any], target: ModelSpec) -> DraftSpec:
    if "draft_vocab_size" in config:
        raise StartupError("this is an EAGLE head. Use eagle3: in place of draft:.")
    model = read_spec(config)
    return DraftSpec(model, model.vocab_size)


# By the NAME in `--speculate NAME:MODEL`. Without a MODEL, the drafter is in the target's files.
METHODS = {
    "draft": Method(_read_draft_model),
    "eagle3": Method(read_eagle_spec, "splitserve.common.models.eagle:EagleHead"),
    "mtp": Method(read_mtp_spec, "splitserve.common.models.mtp:MtpHead"),
}


@dataclass(frozen=True, slots=True)
class Draft:
    method: str
    checkpoint: Checkpoint | None  # unless it is the target's
    spec: DraftSpec


def locate_draft(settings: EngineSettings, target: Checkpoint, spec: ModelSpec) -> Draft | None:
    method, _, model = (settings.speculate or "").partition(":")
    if method not in METHODS:
        return None
    try:
        checkpoint = Checkpoint.locate(model) if model else None
        draft = METHODS[method].read_spec((checkpoint or target).read_json("config.json"), spec)
        if not all(retention.paged for retention in draft.model.retentions):
            raise StartupError(
                "its recurrent states could not be taken back after a wrong guess. "
                "Use a drafter with attention layers only."
            )
        if draft.hidden_state_layers:
            _check_equal("hidden size", draft.model.hidden_size, spec.hidden_size)
            _check_equal("residual width", draft.model.residual_width, spec.residual_width)
        _check_equal("vocabulary size", draft.model.vocab_size, spec.vocab_size)
        if checkpoint:
            _check_same_tokens(checkpoint, target)
        elif spec.mtp and settings.load_format != "random":
            _check_holds(target, f"{spec.mtp.embedding_norm}.weight")
    except StartupError as error:
        raise StartupError(f"--speculate {settings.speculate}: {error}") from None
    return Draft(method, checkpoint, draft)


def layouts_with_draft(
    settings: EngineSettings, target: ModelSpec, draft: Draft | None
) -> list[CacheLayout]:
    """A drafter may lag far behind, so its pools keep all tokens. A replica's leader has them."""
    layouts, size = cache_layouts(settings, target), settings.block_size
    if draft is None:
        return layouts
    own = pools_of(cache_layout(draft.spec.model, Partition(), size, kv_dtype(settings, target)))
    pools = {POOL_PREFIX + name: pool for name, pool in own.items()}
    if draft.spec.hidden_state_layers:
        width = max(n for n in range(1, _WIDEST_PAGE + 1) if target.residual_width % n == 0)
        heads, dtype = Span(0, target.residual_width // width), weight_dtype(settings, target)
        pools[HIDDEN_STATES] = PoolLayout(Span(0, 1), heads, size, width, dtype, planes=1)
    empty = {name: replace(pool, layers=Span(0, 0)) for name, pool in pools.items()}
    for rank, layout in enumerate(layouts):
        together = layout[0].pools | (empty if rank else pools)
        layout[0] = replace(layout[0], pools=together, deferred=frozenset(pools))
    return layouts


def _check_equal(what: str, theirs: object, targets: object) -> None:
    if theirs != targets:
        raise StartupError(
            f"its {what} is {theirs}, and the target's is {targets}. Use one made for this model."
        )


def _check_holds(target: Checkpoint, tensor: str) -> None:
    """Fine-tunes and quantised copies often drop these layers, and leave the config as it was."""
    if not any(name.endswith(tensor) for name in target.tensor_names()):
        raise StartupError(
            f"this checkpoint was saved without its multi-token-prediction layers: it lacks "
            f"{tensor}. Use one that has them, or ngram, draft:MODEL or eagle3:MODEL."
        )


def _check_same_tokens(draft: Checkpoint, target: Checkpoint) -> None:
    """Added tokens are left out: a base model and its chat version often name them differently."""
    theirs, targets = _tokens(draft), _tokens(target)
    for number in sorted(theirs.keys() & targets.keys()):
        _check_equal(f"vocabulary's token {number}", repr(theirs[number]), repr(targets[number]))


class _AddedToken(msgspec.Struct):
    id: int


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram lists its tokens with their scores


class _TokenizerFile(msgspec.Struct):
    model: _TokenizerModel | None = None
    added_tokens: list[_AddedToken] | None = None


def _tokens(checkpoint: Checkpoint) -> dict[int, str]:
    try:
        tokenizer = msgspec.convert(checkpoint.read_json("tokenizer.json"), _TokenizerFile)
    except msgspec.ValidationError as error:
        path = checkpoint.file("tokenizer.json")
        raise StartupError(f"{path} holds no tokenizer ({error}). Repair the file.") from None
    vocab = tokenizer.model.vocab if tokenizer.model else {}
    pairs = vocab.items() if isinstance(vocab, dict) else ((t, n) for n, (t, _) in enumerate(vocab))
    added = {token.id for token in tokenizer.added_tokens or ()}
    return {number: token for token, number in pairs if number not in added}
