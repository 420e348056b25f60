"""A program that tries out one grammar, from standard input, and prints its verdict.

llguidance overflows its stack on some grammars and takes minutes over others, and neither can be
caught in a thread. This file imports nothing of ours, so that it starts quickly.
"""

import json
import re
import resource
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

_STACK_BYTES = 2**20  # far less than a worker's threads have, so what passes here is safe there
_MEMORY_BYTES = 2**31
_LARGEST_VOCABULARY = 2**19


class _StandIn:
    """Bytes, and every token that the grammar names. A real vocabulary takes seconds to load."""

    bos_token_id = None

    def __init__(self, lark: str) -> None:
        names = sorted(set(re.findall(r"<[^<>\s]+>", lark)))
        ids = re.findall(r"\d{1,9}", " ".join(name for name in names if name.startswith("<[")))
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"\xff" + name.encode() for name in names]  # how special tokens are marked
        size = min(max(map(int, ids), default=0) + 1, _LARGEST_VOCABULARY)
        self.tokens += [b""] * (size - len(self.tokens))
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"\xff<end of the grammar>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _verdict(grammars: list[dict[str, Any]]) -> dict[str, str]:
    for grammar in grammars:
        if "source" in grammar:
            try:
                grammar["lark_grammar"] = any_to_lark(grammar.pop("source"))
            except Exception as error:  # the only type that the converter raises
                return {"problem": f"is neither Lark nor GBNF: {error}"}
    definition = json.dumps({"grammars": grammars}, ensure_ascii=False)
    limits = LLParserLimits(verbose_errors=False)
    vocabulary = _StandIn(" ".join(grammar.get("lark_grammar", "") for grammar in grammars))
    matcher = LLMatcher(
        LLTokenizer(TokenizerWrapper(vocabulary)), definition, log_level=0, limits=limits
    )
    matcher.compute_bitmask()
    if matcher.is_error():
        problem = matcher.get_error().removesuffix("<non-verbose/>")
        return {"problem": problem.replace("NoExtensionBias", "no text has this form")}
    return {"definition": definition}


def _main(cpu_seconds: int) -> None:
    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_DATA: _MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        _, allowed = resource.getrlimit(kind)
        if allowed == resource.RLIM_INFINITY or most < allowed:
            resource.setrlimit(kind, (most, most))
    grammars = json.load(sys.stdin.buffer)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(_verdict(grammars)))).start()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
