"""Turns a request's bad words and thinking budget into what a worker needs, which has no text."""

from functools import cache

from splitserve.common.sampling.thinking_budget import ThinkingBudget
from splitserve.router.core.conversation import Conversation
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.tokenizer import Tokenizer

_WHITE_SPACE = " ", "\n", "\n\n"  # that a model may write before it opens its thinking


def bad_word_ids(words: list[str], tokenizer: Tokenizer) -> frozenset[tuple[int, ...]]:
    """Each word as it begins a text, and as it follows a space."""
    bare = [word.lstrip(" ") or word for word in words]
    spellings = (tokenizer.encode(space + word, False) for word in bare for space in ("", " "))
    return frozenset(map(tuple, filter(None, spellings)))


def thinking_budget(
    chat: Conversation, markup: ReplyMarkup, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """Not every template can turn thinking off, but a budget of 0 can."""
    tokens = 0 if chat.reasoning_effort == "none" else chat.thinking_budget
    opener, closer = markup.thinking_format.start, markup.thinking_format.end
    if tokens is None or markup.thinking == "never" or closer in markup.given:
        return None
    given = markup.given.lstrip()
    if markup.thinking == "begun" or given.startswith(opener):
        awaited = ""
    elif opener.startswith(given):
        awaited = opener.removeprefix(given)
    else:
        return None
    closing = tuple(tokenizer.encode(closer, False))
    spellings = _spellings(tokenizer, opener, closer)
    return ThinkingBudget(tokens, awaited.encode(), closer.encode(), closing, spellings)


@cache
def _spellings(tokenizer: Tokenizer, *markers: str) -> dict[int, bytes]:
    ids = {token for text in _WHITE_SPACE for token in tokenizer.encode(text, False)}
    for marker in markers:
        ids.update(usual := tokenizer.encode(marker, False))
        # The tokens of a marker in plain text depend on what stands around it.
        if not any(map(tokenizer.is_added, usual)):
            ids.update(_overlapping(marker.encode(), tokenizer))
    return {token: tokenizer.token_bytes(token) for token in ids}


def _overlapping(marker: bytes, tokenizer: Tokenizer) -> list[int]:
    starts = tuple(marker[:length] for length in range(1, len(marker)))
    ends = tuple(marker[length:] for length in range(1, len(marker)))
    return [
        token
        for token, text in enumerate(map(tokenizer.token_bytes, range(tokenizer.size)))
        if text in marker or marker in text or text.endswith(starts) or text.startswith(ends)
    ]
