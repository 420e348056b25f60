"""A program that tries out one grammar, from standard input, and prints its verdict.

llguidance overflows its stack on some grammars and takes minutes over others, and neither can be
caught in a thread. This file imports nothing of ours, so that it starts quickly.
"""

import json
import os
import resource
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

_STACK_BYTES = 2**20  # far less than a worker's threads have, so what passes here is safe there
_MEMORY_BYTES = 2**31


def _verdict(grammars: list[dict[str, Any]]) -> dict[str, str]:
    for grammar in grammars:
        if "source" in grammar:
            try:
                grammar["lark_grammar"] = any_to_lark(grammar.pop("source"))
            except Exception as error:  # the only type that the converter raises
                return {"problem": f"is neither Lark nor GBNF: {error}"}
    definition = json.dumps({"grammars": grammars}, ensure_ascii=False)
    limits = LLParserLimits(verbose_errors=False)
    if problem := LLMatcher.validate_grammar(definition, limits=limits):
        return {"problem": problem}
    # Only to see that it returns. Errors that depend on the vocabulary are the worker's to find.
    LLMatcher(LLTokenizer("byte"), definition, log_level=0, limits=limits).compute_bitmask()
    return {"definition": definition}


def _main(cpu_seconds: int) -> None:
    os.nice(5)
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
