"""Has each new grammar tried out in a process of its own, and remembers the verdicts."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from splitserve.common.base.errors import InvalidRequestError, OverloadedError, RequestError
from splitserve.router.grammar.assembly import GrammarSource

CPU_SECONDS = 5
_WALL_SECONDS = 120
_QUICK_CPU_SECONDS = 1
_CACHE_CHARACTERS = 2**25
_CHARACTERS_PER_ENTRY = 1024
_TRIAL = "splitserve.router.grammar.trial"
# Out of time, of stack or of memory. Any other signal is not the grammar's doing.
_EXHAUSTED = (signal.SIGXCPU, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)

Verdict = dict[str, str]  # with a "definition" or a "problem", or empty if undecided
_Key = tuple[str, str]  # a tenant, as a quick answer shows that a grammar came before, and a source

_TOO_COMPLEX = {"problem": f"is too deep, or needs over {CPU_SECONDS} s to compile. Simplify it."}
# A grammar that outlasts a quick trial starts over in the slow lane, behind its like.
_quick = ThreadPoolExecutor(2, "grammar")
_slow = ThreadPoolExecutor(1, "slow-grammar")


class GrammarChecker:
    def __init__(self) -> None:
        self._verdicts: OrderedDict[_Key, Verdict] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    async def compile(self, grammar: GrammarSource, tenant: str = "") -> str:
        """The grammar as workers take it."""
        run, key = asyncio.get_running_loop().run_in_executor, (tenant, grammar.source)
        verdict = (
            self._cached(key)
            or await run(_quick, self._check, key, _QUICK_CPU_SECONDS, {})
            or await run(_slow, self._check, key, CPU_SECONDS, _TOO_COMPLEX)
        )
        if "problem" in verdict:
            raise InvalidRequestError(grammar.field, verdict["problem"].strip()[:500])
        return verdict["definition"]

    def _check(self, key: _Key, cpu_seconds: int, if_it_dies: Verdict) -> Verdict:
        # Another request may have brought the same grammar while this one waited.
        verdict = self._cached(key) or _run_trial(key[1], cpu_seconds) or if_it_dies
        if verdict:
            self._cache(key, verdict)
        return verdict

    def _cached(self, key: _Key) -> Verdict | None:
        with self._lock:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def _cache(self, key: _Key, verdict: Verdict) -> None:
        with self._lock:
            if key not in self._verdicts:
                self._verdicts[key] = verdict
                self._characters += _size(key, verdict)
            while self._characters > _CACHE_CHARACTERS:
                self._characters -= _size(*self._verdicts.popitem(last=False))


def _size(key: _Key, verdict: Verdict) -> int:
    return len(key[1]) + sum(map(len, verdict.values())) + _CHARACTERS_PER_ENTRY


def _run_trial(source: str, cpu_seconds: int) -> Verdict | None:
    """Nothing, if the grammar killed the process or used up its time."""
    command = [sys.executable, "-P", "-m", _TRIAL, str(cpu_seconds)]
    try:
        trial = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=_WALL_SECONDS
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        cause = type(error).__name__
        raise OverloadedError(f"the router is too busy to check a grammar ({cause})") from None
    if -trial.returncode in _EXHAUSTED:
        return None
    if trial.returncode:
        details = trial.stderr[-500:].decode(errors="replace") or f"status {trial.returncode}"
        raise RequestError(f"checking a grammar failed: {details}")
    verdict: Verdict = json.loads(trial.stdout)
    return verdict
