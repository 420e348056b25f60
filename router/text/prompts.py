"""Prompts as tokens, and tokens as text, for no more work than the limits allow."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.base.images import PromptImage
from splitserve.router.core.conversation import Conversation
from splitserve.router.text.control_tokens import Rendered
from splitserve.router.text.image_prompts import CheckedImage
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.windows import encode_within

# With these, an answer fits the 4 MiB that a gRPC client accepts by default.
MAX_TOKENIZED = 2**20
MAX_DETOKENIZED_BYTES = 4_000_000


class Encoded(NamedTuple):
    text: str
    tokens: list[int]
    images: tuple[PromptImage, ...] = ()


def field_of(given: object) -> str:
    return "messages" if isinstance(given, Conversation) else "prompt"


def encode(
    given: str | Conversation,
    model: ServedModel,
    add_special_tokens: bool | None,
    most_tokens: int,
    too_long: Callable[[str, str], InvalidRequestError],
    salt: str = "",
) -> Encoded:
    """It gives up early on a text that is far over `most_tokens`."""
    images: list[CheckedImage] = []
    if isinstance(given, Conversation) and given.images:
        if model.images is None:
            raise InvalidRequestError("messages", "this model takes no images, only text")
        images = model.images.check(given, salt)
        if (count := model.images.tokens(images)) > most_tokens:
            raise too_long("messages", f"the {count} tokens of their images do not fit")
    text, source, tokenizer = (
        Rendered(given, given, model.tokenizer)
        if isinstance(given, str)
        else _render(given, images, model)
    )
    if add_special_tokens is None:
        add_special_tokens = isinstance(given, str)  # a template writes its own
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(field_of(given), "holds a lone surrogate") from None
    ids = encode_within(tokenizer, source, most_tokens) if text else []
    if ids is None:
        raise too_long(field_of(given), f"{len(text)} characters do not fit")
    before, after = model.tokenizer.added_around if add_special_tokens and text else ([], [])
    ids = [*before, *ids, *after]
    return Encoded(text, ids, model.images.locate(images, ids) if images and model.images else ())


def tokenize(
    given: str | Conversation, model: ServedModel, add_special_tokens: bool | None
) -> list[int]:
    """Not bound by the context, so that a client can find out by how much a text is too long."""

    def too_long(field: str, problem: str) -> InvalidRequestError:
        return InvalidRequestError(field, f"{problem} in the limit of {MAX_TOKENIZED} tokens")

    ids = encode(given, model, add_special_tokens, MAX_TOKENIZED, too_long).tokens
    if len(ids) > MAX_TOKENIZED:
        raise too_long(field_of(given), f"{len(ids)} tokens do not fit")
    return ids


def detokenize(ids: list[int], model: ServedModel, field: str) -> str:
    most_bytes = sum(len(model.tokenizer.token_bytes(token)) for token in ids)
    if most_bytes <= 2 * MAX_DETOKENIZED_BYTES:
        text = model.tokenizer.decode(ids)
        if len(text.encode()) <= MAX_DETOKENIZED_BYTES:
            return text
    raise InvalidRequestError(field, f"their text exceeds {MAX_DETOKENIZED_BYTES} bytes")


def _render(conversation: Conversation, images: list[CheckedImage], model: ServedModel) -> Rendered:
    if model.chat_template is None:
        raise InvalidRequestError(
            "messages",
            "this model has no chat template. Give --chat-template a Jinja file when you start "
            "the server, or chat_template= to an LLM.",
        )
    if images and model.images:
        return model.control_tokens.render(conversation, partial(model.images.render, images))
    return model.control_tokens.render(conversation, model.chat_template.render)
