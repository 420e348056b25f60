"""The ways to spell arguments, as data. The readers, the writers and the grammars follow it."""

from msgspec import Struct


class Literals(Struct, frozen=True, tag=True):
    """Values that show their own types, in brackets."""

    quotes: str = '"'  # each of which may enclose a string with escapes
    fence: str = ""  # encloses a string with none. Keys are then bare, and sorted.
    keywords: bool = False  # the arguments are (key=value), and not an object

    @property
    def brackets(self) -> str:
        """Around the arguments."""
        return "()" if self.keywords else "{}"


class Tags(Struct, frozen=True, tag=True):
    """Each argument between tags, a string as it is. Only the schema tells 1 from "1"."""

    before_key: str
    before_value: str
    after_value: str
    end: str  # follows the last argument
    separator: str = "\n"  # follows each
    padding: str = ""  # on both sides of a value
    before_literal: str = ""  # in place of `before_value`, if the value is not a string

    @property
    def key_ends(self) -> str:
        """The characters that a key cannot hold."""
        return self.before_value[0] + "\n"


Notation = Literals | Tags

JSON = Literals()
PYTHON = Literals(quotes="\"'", keywords=True)

# Templates print a constant as Python does, so every notation but JSON has both spellings.
PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
# The characters that a bare key cannot hold, by the sign that follows it.
BARE_KEY_ENDS = {":": ":,{}<\"' \t\r\n", "=": "=,()\"' \t\r\n"}
