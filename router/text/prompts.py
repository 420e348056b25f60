"""Prompts as tokens, and tokens as text, for no more work than the limits allow."""

from collections.abc import Callable

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.conversation import Conversation
from splitserve.router.text.control_tokens import Rendered
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.windows import encode_within

# With these, an answer fits the 4 MiB that a gRPC client accepts by default.
MAX_TOKENIZED = 2**20
MAX_DETOKENIZED_BYTES = 4_000_000


def field_of(given: object) -> str:
    return "messages" if isinstance(given, Conversation) else "prompt"


def encode(
    given: str | Conversation,
    model: ServedModel,
    add_special_tokens: bool | None,
    most_tokens: int,
    too_long: Callable[[str, str], InvalidRequestError],
) -> tuple[str, list[int]]:
    """The text and its tokens. It gives up early on a text that is far over `most_tokens`."""
    text, source, tokenizer = (
        Rendered(given, given, model.tokenizer) if isinstance(given, str) else _render(given, model)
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
    return text, [*before, *ids, *after]


def tokenize(
    given: str | Conversation, model: ServedModel, add_special_tokens: bool | None
) -> list[int]:
    """Not bound by the context, so that a client can find out by how much a text is too long."""

    def too_long(field: str, problem: str) -> InvalidRequestError:
        return InvalidRequestError(field, f"{problem} in the limit of {MAX_TOKENIZED} tokens")

    _, ids = encode(given, model, add_special_tokens, MAX_TOKENIZED, too_long)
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


def _render(conversation: Conversation, model: ServedModel) -> Rendered:
    if model.chat_template is None:
        raise InvalidRequestError(
            "messages", "this model has no chat template. Start the server with --chat-template."
        )
    return model.control_tokens.render(conversation, model.chat_template.render)
