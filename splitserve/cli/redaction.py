"""Keeps secrets out of error messages, also those that were given in the wrong place."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

# Longer than any of ours, it is likely to have a value run into it.
_FLAG = re.compile(r"--?[a-z][a-z0-9_-]{0,27}")
# The keys of TLS are paths, which errors have to name.
_SECRET_NAME = re.compile(r".*(?<!tls[-_])(key|token|secret|password)", re.IGNORECASE)
_IN_A_URL = (
    re.compile(r"(?:^|//|=)[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"//([^\s/:@]+)@"),
    re.compile(r"[?&][\w-]*(?:key|token|secret|password|signature)=([^\s&]+)", re.IGNORECASE),
)
# Variables such as USE_TOKEN=true would blot out ordinary words.
_SHORTEST_SECRET = 6


def without_values(message: str, arguments: Sequence[str]) -> str:
    """For argparse, which quotes what it cannot place. After a misspelt flag, that may be a key."""
    flagged = list(itertools.dropwhile(lambda word: word[:1] != "-", _words(arguments)))
    values = [word for word in flagged if not _FLAG.fullmatch(word)]
    return _blot(message, [*values, *_after_secret_flags(flagged), *_in_urls(arguments)])


def without_secrets(message: str, arguments: Sequence[str], environ: Mapping[str, str]) -> str:
    """For any later error. The second word of `--api-key a b` has by then become the model."""
    named = [value for name, value in environ.items() if _SECRET_NAME.fullmatch(name)]
    words = [*" ".join(named).split(), *_after_secret_flags(_words(arguments))]
    secrets = [w for w in words if len(w) >= _SHORTEST_SECRET and not os.path.exists(w)]  # noqa: PTH110
    return _blot(message, [*secrets, *_in_urls([*arguments, *environ.values()])])


def _words(arguments: Sequence[str]) -> list[str]:
    """A flag is parted from its value, even where quotes have joined the two."""
    return [
        part
        for word in " ".join(arguments).split()
        for part in (word.split("=", 1) if word.startswith("-") else [word])
        if part
    ]


def _after_secret_flags(words: list[str]) -> Iterator[str]:
    """The next word, whatever it looks like, and the others up to the next flag."""
    for at, word in enumerate(words[:-1]):
        if word.startswith("-") and _SECRET_NAME.fullmatch(word):
            yield words[at + 1]
            yield from itertools.takewhile(lambda w: not _FLAG.fullmatch(w), words[at + 2 :])


def _in_urls(values: Sequence[str]) -> list[str]:
    return [found for value in values for place in _IN_A_URL for found in place.findall(value)]


def _blot(message: str, secrets: Iterable[str]) -> str:
    spellings = {spelling for secret in secrets for spelling in (secret, repr(secret)[1:-1])}
    for spelling in sorted(spellings - {"--"}, key=len, reverse=True):
        message = re.sub(rf"(?<![\w-]){re.escape(spelling)}(?![\w-])", "***", message)
    return message
