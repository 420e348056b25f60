"""What `--speculate` names, and whether it fits the target. It reads configs alone."""

from dataclasses import dataclass
from typing import Any

import msgspec

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings
from splitserve.common.spec.families.eagle3 import read_eagle_spec
from splitserve.common.spec.model import DraftSpec, ModelSpec
from splitserve.common.spec.registry import read_spec


@dataclass(frozen=True, slots=True)
class Draft:
    """A draft model or an EAGLE head."""

    checkpoint: Checkpoint
    spec: DraftSpec

    @property
    def setting(self) -> str:
        """With its folder, so that every process gets the same commit."""
        return f"{'eagle3' if self.spec.eagle else 'draft'}:{self.checkpoint.folder}"


def locate_draft(settings: EngineSettings, target: Checkpoint, spec: ModelSpec) -> Draft | None:
    kind, _, model = (settings.speculate or "").partition(":")
    if not model:
        return None
    try:
        checkpoint = Checkpoint.locate(model)
        config = checkpoint.read_json("config.json")
        if kind == "eagle3":
            draft = read_eagle_spec(config, len(spec.layers))
            _check_equal("hidden size", draft.model.hidden_size, spec.hidden_size)
        else:
            draft = _read_draft_model(config)
        _check_equal("vocabulary size", draft.model.vocab_size, spec.vocab_size)
        _check_same_tokens(checkpoint, target)
    except StartupError as error:
        raise StartupError(f"--speculate {settings.speculate}: {error}") from None
    return Draft(checkpoint, draft)


def _read_draft_model(config: dict[str, Any]) -> DraftSpec:
    if "draft_vocab_size" in config:
        raise StartupError("this is an EAGLE head. Use eagle3: in place of draft:.")
    model = read_spec(config)
    if not all(retention.paged for retention in model.retentions):
        raise StartupError(
            "its Mamba states could not be taken back after a wrong guess. "
            "Use a draft model with attention layers only."
        )
    return DraftSpec(model)


def _check_equal(what: str, theirs: object, targets: object) -> None:
    if theirs != targets:
        raise StartupError(
            f"its {what} is {theirs}, and the target's is {targets}. Use one made for this model."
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
        path = checkpoint.folder / "tokenizer.json"
        raise StartupError(f"{path} holds no tokenizer ({error}). Repair the file.") from None
    vocab = tokenizer.model.vocab if tokenizer.model else {}
    pairs = vocab.items() if isinstance(vocab, dict) else ((t, n) for n, (t, _) in enumerate(vocab))
    added = {token.id for token in tokenizer.added_tokens or ()}
    return {number: token for token, number in pairs if number not in added}
