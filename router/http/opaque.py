"""Text that a client carries from one turn to the next, in a field that it does not look into.

Other servers encrypt or sign such a field. Here it is only encoded: it holds nothing that the
client could not ask to see, or put in its prompt by itself. So any router can read it.
"""

from base64 import b64decode, b64encode

_HEADER = b"splitserve:1:"  # with the format's version


def to_opaque(text: str) -> str:
    return b64encode(_HEADER + text.encode()).decode()


def from_opaque(value: str | None) -> str | None:
    """None if another server made it."""
    try:
        data = b64decode(value or "")
        return data.removeprefix(_HEADER).decode() if data.startswith(_HEADER) else None
    except ValueError:
        return None
