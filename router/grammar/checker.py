"""Has each new grammar tried out in a process of its own, and remembers the verdicts."""

import asyncio
import json
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from splitserve.common.errors import InvalidRequestError, OverloadedError, RequestError
from splitserve.router.grammar.assembly import Draft

CPU_SECONDS = 5
_WALL_SECONDS = 120
_QUICK_CPU_SECONDS = 1
_REMEMBERED_CHARACTERS = 2**25
_CHARACTERS_PER_ENTRY = 1024
_TRIAL = Path(__file__).with_name("trial.py")

Verdict = dict[str, str]

_TOO_COMPLEX = {"problem": f"is too deep, or needs over {CPU_SECONDS} s to compile. Simplify it."}
# A grammar that outlasts a quick trial starts over in the slow lane, behind its like.
_quick = ThreadPoolExecutor(2, "grammar")
_slow = ThreadPoolExecutor(1, "slow-grammar")


class GrammarChecker:
    def __init__(self) -> None:
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    async def define(self, draft: Draft) -> str:
        """The grammar in llguidance's own format."""
        run, grammars = asyncio.get_running_loop().run_in_executor, draft.grammars
        verdict = (
            self._recall(grammars)
            or await run(_quick, self._judge, grammars, _QUICK_CPU_SECONDS, {})
            or await run(_slow, self._judge, grammars, CPU_SECONDS, _TOO_COMPLEX)
        )
        if "problem" in verdict:
            raise InvalidRequestError(draft.field, verdict["problem"].strip()[:500])
        return verdict["definition"]

    def _judge(self, grammars: str, cpu_seconds: int, if_it_dies: Verdict) -> Verdict:
        # Another request may have brought the same grammar while this one waited.
        verdict = self._recall(grammars) or _run_trial(grammars, cpu_seconds) or if_it_dies
        if verdict:
            self._remember(grammars, verdict)
        return verdict

    def _recall(self, grammars: str) -> Verdict | None:
        with self._lock:
            if grammars in self._verdicts:
                self._verdicts.move_to_end(grammars)
            return self._verdicts.get(grammars)

    def _remember(self, grammars: str, verdict: Verdict) -> None:
        with self._lock:
            if grammars not in self._verdicts:
                self._verdicts[grammars] = verdict
                self._characters += len(grammars) + _CHARACTERS_PER_ENTRY
            while self._characters > _REMEMBERED_CHARACTERS:
                oldest, _ = self._verdicts.popitem(last=False)
                self._characters -= len(oldest) + _CHARACTERS_PER_ENTRY


def _run_trial(grammars: str, cpu_seconds: int) -> Verdict | None:
    """Nothing, if the grammar killed the process or used up its time."""
    command = [sys.executable, "-P", str(_TRIAL), str(cpu_seconds)]
    try:
        trial = subprocess.run(
            command, input=grammars.encode(), capture_output=True, timeout=_WALL_SECONDS
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        cause = type(error).__name__
        raise OverloadedError(f"the router is too busy to check a grammar ({cause})") from None
    if trial.returncode < 0:
        return None
    if not trial.stdout:
        raise RequestError(f"checking a grammar failed: {trial.stderr[-500:]!r}")
    verdict: Verdict = json.loads(trial.stdout)
    return verdict
