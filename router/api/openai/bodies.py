"""The JSON body of each route."""

from typing import Annotated, Any, Self, cast

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.params import MAX_LOGPROBS
from splitserve.router.api.openai.messages import ChatFields, Messages
from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.api.openai.unsupported import (
    OF_CHATS,
    OF_COMPLETIONS,
    OF_PROMPTS,
    OF_THINKING_MODELS,
)
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.request import PromptBatch, Request
from splitserve.router.http.bodies import WHOLE, Body, Integer, Items, refuse
from splitserve.router.text.served_model import ServedModel

_COMPLETION_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    unsupported = OF_COMPLETIONS

    prompt: str | Items[int] | Items[str | Items[int]]
    """A text, a list of token ids, or a batch of those."""
    logprobs: Integer | None = None
    """Report log probabilities, with this many alternatives, up to 128."""
    echo: bool | None = None
    """Begin each choice with its prompt. With logprobs, the prompt is scored too."""

    def request(self) -> Request:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = PromptBatch(prompt) if len(prompt) > 1 else prompt[0]
        return self._request(prompt, _COMPLETION_DEFAULT_MAX_TOKENS, self.logprobs, bool(self.echo))


class ChatBody(ChatFields, GenerationBody):
    unsupported = OF_CHATS

    messages: Messages
    """The conversation, oldest first."""
    logprobs: bool | None = None
    """Report each token's log probability and bytes."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] | None = None
    """With this many alternatives."""

    def for_model(self, model: ServedModel) -> Self:
        if model.thinks:
            refuse(OF_THINKING_MODELS, self.model_extra or {})
        return self

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._request(self.conversation(self.messages), None, logprobs)


class TokenizeBody(ChatFields, Body):
    unsupported = OF_PROMPTS

    prompt: str | None = None
    """A text."""
    messages: Messages | None = None
    """Or a conversation, which is rendered with the chat template."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add its special tokens. Default: to a text, and not to a chat."""
    return_token_strs: bool | None = None
    """Also give each token as the vocabulary spells it."""

    def given(self) -> str | Conversation:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("prompt", "set one of prompt and messages")
        return cast(str, self.prompt) if self.messages is None else self.conversation(self.messages)


class DetokenizeBody(Body):
    tokens: Items[int]
    """Token ids."""
    skip_special_tokens: bool | None = None
    """Leave special tokens out of the text. Default: false."""
