"""A schema's grammar, walked byte by byte."""

import json

from llguidance import LLMatcher, LLTokenizer

from splitserve.common.sampling.grammar_limits import parser_limits
from splitserve.router.grammar.schema.lark import schema_to_lark

_BYTES = LLTokenizer("byte")
_CLOSERS = b'"]}'


class Compiled:
    def __init__(self, schema):
        lark = schema_to_lark(schema)
        self._start = LLMatcher(_BYTES, lark, log_level=0, limits=parser_limits(lark))
        assert not self._start.is_error(), self._start.get_error()

    def takes_text(self, text):
        data = [*text.encode(), _BYTES.eos_token]
        return self._start.validate_tokens(data) == len(data)

    def takes(self, value):
        return self.takes_text(json.dumps(value, ensure_ascii=False))

    def sample(self, chance, favourites=b""):
        """A random text of the grammar, or nothing if it grows too long. No walk may get stuck."""
        matcher, text = self._start.deep_copy(), b""
        while len(text) < 400:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = [byte for byte in range(256) if mask[byte]]
            if mask[_BYTES.eos_token] and (not allowed or chance.random() < 0.4):
                return text.decode()
            preferred = chance.choice([_CLOSERS, favourites, favourites, range(128), range(256)])
            byte = chance.choice([byte for byte in allowed if byte in preferred] or allowed)
            matcher.consume_token(byte)
            text += bytes([byte])
        return None
