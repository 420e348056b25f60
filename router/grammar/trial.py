"""A program that compiles one grammar, from standard input, and prints its verdict.

llguidance overflows its stack on some grammars and takes minutes over others, and neither can be
caught in a thread. It imports little, so that it starts quickly. Only a `GrammarError` is the
client's fault: any other exception ends the program with a traceback.
"""

import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from splitserve.router.grammar.compiler import GrammarError, compile_grammar

_STACK_BYTES = 2**22  # half of what a worker's threads have, so what passes here is safe there
_MEMORY_BYTES = 2**31


def _verdict(source: bytes) -> dict[str, str]:
    try:
        return {"definition": compile_grammar(**json.loads(source))}
    except GrammarError as error:
        return {"problem": str(error)}
    except (RecursionError, MemoryError):
        return {"problem": "is too deep or too large. Simplify it."}


def _main(cpu_seconds: int) -> None:
    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_DATA: _MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        _, allowed = resource.getrlimit(kind)
        if allowed == resource.RLIM_INFINITY or most < allowed:
            # The soft limit of CPU time has a signal of its own, which the checker knows.
            resource.setrlimit(kind, (most, most + 1))
    sys.setrecursionlimit(3000)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(_verdict, sys.stdin.buffer.read()).result()))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
