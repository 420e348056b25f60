"""The model calls a custom tool as a function of one string. Clients get just that string."""

import json
import re
from collections.abc import Iterable

from splitserve.router.core.events import CallArguments, CallStart, ReplyEvent

_UP_TO_VALUE = re.compile(r'[^:]*:\s*"')
# Half of a surrogate pair waits for the other.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?:d[89ab]..\\u....|(?!d[89ab])....))*+', re.IGNORECASE
)


class CustomInputs:
    """Of one choice. A grammar has held the arguments to their form."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._is_custom = False
        self._in_value = False
        self._unread = ""

    def unwrap(self, events: list[ReplyEvent]) -> list[ReplyEvent]:
        unwrapped = []
        for event in events:
            if isinstance(event, CallStart):
                self._is_custom = event.is_custom = event.name in self._names
                self._in_value, self._unread = False, ""
            elif isinstance(event, CallArguments) and self._is_custom:
                event.text = self._read(event.text)
                if not event.text:
                    continue
            unwrapped.append(event)
        return unwrapped

    def _read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._in_value and (head := _UP_TO_VALUE.match(self._unread)):
            self._in_value, self._unread = True, self._unread[head.end() :]
        if not (self._in_value and (whole := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
