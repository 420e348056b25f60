"""A request as either client API hands it over, and its checking and tokenising."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from splitserve.common.errors import InvalidRequestError
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.router.served_model import ServedModel
from splitserve.router.text.chat_template import Message

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_SALT_LENGTH = 256
MAX_TIMEOUT_SECONDS = 86_400
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has, so that it is tokenised only once
_TOKENS_CHANGED_BY_A_CUT = 256


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]


@dataclass(frozen=True, slots=True)
class Request:
    model: str | None
    input: str | list[int] | Conversation
    # Fields of `SamplingParams` that the client set, beside the stop tokens.
    sampling: dict[str, Any] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: int = 0
    timeout: float | None = None

    def __post_init__(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS:
            raise InvalidRequestError("stop", f"at most {MAX_STOP_STRINGS} strings are allowed")
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise InvalidRequestError("stop", f"each must have 1 to {MAX_STOP_LENGTH} characters")
        if len(self.cache_salt) > MAX_SALT_LENGTH:
            raise InvalidRequestError(
                "cache_salt", f"may have {MAX_SALT_LENGTH} characters at most"
            )
        if not -(2**31) <= self.priority < 2**31:
            raise InvalidRequestError("priority", "must be a signed 32-bit integer")
        if self.timeout is not None and not 0 < self.timeout <= MAX_TIMEOUT_SECONDS:
            raise InvalidRequestError(
                "timeout", f"must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
            )


def prepare(
    request: Request, model: ServedModel, limits: Limits
) -> tuple[list[int], SamplingParams]:
    """The prompt's tokens, and sampling parameters with every default filled in."""
    prompt = _tokenise(request.input, model, limits)
    eos_ids = [] if request.ignore_eos else [i for i in model.eos_ids if 0 <= i < limits.vocab_size]
    defaults = {"max_tokens": limits.max_length - len(prompt), "seed": secrets.randbits(63)}
    params = SamplingParams(
        **(defaults | model.sampling_defaults | request.sampling),
        stop_token_ids=frozenset(request.stop_token_ids + eos_ids),
    )
    limits.check_sampling(prompt, params)
    return prompt, params


def _tokenise(
    given: str | list[int] | Conversation, model: ServedModel, limits: Limits
) -> list[int]:
    is_chat = isinstance(given, Conversation)
    name = "messages" if is_chat else "prompt"
    prompt = _render(given, model) if isinstance(given, Conversation) else given
    if isinstance(prompt, str):
        _refuse_hopeless_text(prompt, name, model, limits)
        # A template writes its own special tokens.
        prompt = model.tokenizer.encode(prompt, add_special_tokens=not is_chat) if prompt else []
    limits.check_prompt(prompt, name)
    return prompt


def _refuse_hopeless_text(text: str, name: str, model: ServedModel, limits: Limits) -> None:
    """Tries ever longer prefixes, so that the work follows the limit and not the text."""
    too_many = limits.max_length + _TOKENS_CHANGED_BY_A_CUT
    size = too_many * _CHARACTERS_PER_TOKEN
    while size < len(text):
        if len(model.tokenizer.encode(text[:size], add_special_tokens=False)) > too_many:
            raise limits.too_long(name, f"{len(text)} characters do not fit")
        size *= 2


def _render(conversation: Conversation, model: ServedModel) -> str:
    if not conversation.messages:
        raise InvalidRequestError("messages", "must not be empty")
    if model.chat_template is None:
        raise InvalidRequestError(
            "messages", "this model has no chat template. Start the server with --chat-template."
        )
    return model.chat_template.render(conversation.messages)
