"""Text in a Lark grammar."""

import json


def quote(text: str) -> str:
    """As a Lark literal, which may not hold DEL as it is."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
