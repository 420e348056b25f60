"""Where tokens begin in the text that they make."""

import codecs


class TextOffsets:
    """Follows the bytes of one text, and counts its characters as decoding does."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, data: bytes) -> int:
        """The index of the character that holds the first of these bytes."""
        if not data:
            return self._length
        self._length += len(self._utf8.decode(data[:1]))
        is_incomplete = bool(self._utf8.getstate()[0])
        start = self._length if is_incomplete else self._length - 1
        self._length += len(self._utf8.decode(data[1:]))
        return start
