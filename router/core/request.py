"""A request as every API hands it over."""

import re
from dataclasses import dataclass, field
from typing import Any

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.params import MAX_CHOICES
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.core.tenants import OPERATOR, Tenant

MAX_PROMPTS = 2048
MAX_CHOICES_IN_ALL = 4096
MAX_PROMPT_TOKENS_IN_ALL = 2**21
MAX_ECHOED_ENTRIES = 2**23  # each choice repeats its prompt's tokens, and their alternatives
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_SALT_LENGTH = 256
MAX_TIMEOUT_SECONDS = 86_400
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Prompt = str | list[int] | Conversation


@dataclass(frozen=True, slots=True)
class PromptBatch:
    prompts: list[str | list[int]]


@dataclass(frozen=True, slots=True)
class Request:
    model: str | None
    input: Prompt | PromptBatch
    # Fields of `SamplingParams` that the client set, beside those that follow.
    sampling: dict[str, Any] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: int = 0
    timeout: float | None = None
    n: int = 1
    echo: bool = False
    structured_output: StructuredOutput | None = None
    add_special_tokens: bool | None = None  # by default to a text, and not to a conversation
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    usage_in_first_message: bool = False
    usage_in_every_message: bool = False
    fits_max_tokens: bool = False  # to the room after the prompt, where it would be refused
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = field(default_factory=list)
    return_prompt_token_ids: bool = False
    ids_field: str = "prompt"  # what the client calls a prompt of token ids
    tenant: Tenant = OPERATOR

    def __post_init__(self) -> None:
        if self.sampling.get("return_routed_experts"):  # they come with the tokens' scores
            for name in "logprobs", "prompt_logprobs":
                self.sampling.setdefault(name, 0)
        if not 0 < len(self.prompts) <= MAX_PROMPTS:
            raise InvalidRequestError("prompt", f"a batch must have 1 to {MAX_PROMPTS} prompts")
        if not 0 < self.n <= MAX_CHOICES:
            raise InvalidRequestError("n", f"must be from 1 to {MAX_CHOICES}")
        if len(self.prompts) * self.n > MAX_CHOICES_IN_ALL:
            raise InvalidRequestError("n", f"a batch may have {MAX_CHOICES_IN_ALL} choices in all")
        if self.echo and isinstance(self.input, Conversation):
            raise InvalidRequestError("echo", "is not for chats")
        _check_strings("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_LENGTH)
        _check_strings("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
        if self.allowed_token_ids == []:
            raise InvalidRequestError("allowed_token_ids", "must not be empty")
        if len(self.cache_salt) > MAX_SALT_LENGTH or _SURROGATE.search(self.cache_salt):
            rule = f"may have {MAX_SALT_LENGTH} Unicode characters at most"
            raise InvalidRequestError("cache_salt", rule)
        if not -(2**31) <= self.priority < 2**31:
            raise InvalidRequestError("priority", "must be a signed 32-bit integer")
        if self.timeout is not None and not 0 < self.timeout <= MAX_TIMEOUT_SECONDS:
            rule = f"must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"
            raise InvalidRequestError("timeout", rule)

    @property
    def salt(self) -> str:
        """Of everything that is cached for it."""
        return self.tenant.salted(self.cache_salt)

    @property
    def prompts(self) -> list[Prompt]:
        return list(self.input.prompts) if isinstance(self.input, PromptBatch) else [self.input]


def _check_strings(field: str, strings: list[str], most: int, longest: int) -> None:
    if len(strings) > most or not all(0 < len(string) <= longest for string in strings):
        rule = f"{most} strings at most, of 1 to {longest} characters"
        raise InvalidRequestError(field, f"may be {rule}")


def size_of(prompt: Prompt) -> int:
    """Roughly the characters or tokens that must be read."""
    if not isinstance(prompt, Conversation):
        return len(prompt)
    per_item = 256
    calls = [call for message in prompt.messages for call in message.get("tool_calls") or ()]
    texts = [value for message in prompt.messages for value in message.values()]
    texts += [call["function"].get("arguments") for call in calls]
    texts += [tool.description for tool in prompt.tools]
    items = len(prompt.messages) + len(prompt.tools) + len(calls)
    return per_item * items + sum(len(text) for text in texts if isinstance(text, str))
