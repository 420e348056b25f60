"""Maps a reasoning effort to the variables that a chat template understands."""

from collections.abc import Callable
from typing import get_args

from splitserve.router.core.conversation import Effort
from splitserve.router.core.json_input import Json
from splitserve.router.text.thinking_formats import THINKING_SWITCHES

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
_USUAL = "medium"
_NO_LEVEL = "probe_level"
# A template that prints any word does not show which ones its model was trained on.
_COMMON_LEVELS = "low", "medium", "high"
_OFF: Json = dict.fromkeys(THINKING_SWITCHES, False)
_ON: Json = dict.fromkeys(THINKING_SWITCHES, True)

Sampler = Callable[[Json], str | None]  # a prompt with those variables, unless they are refused


def effort_variables(sample: Sampler) -> dict[str, Json]:
    """For each effort, and for "on". Templates ignore what they do not know, so samples tell."""
    prints_any = _NO_LEVEL in (sample(_asking_for(_NO_LEVEL)) or "")
    tried = _COMMON_LEVELS if prints_any else _LEVELS
    samples = {level: text for level in tried if (text := sample(_asking_for(level)))}
    default, off = sample(_ON) or "", _OFF | {"reasoning_effort": "none"}
    if prints_any:
        off = _asking_for(tried[0]) | _OFF
    elif sample(off) is None:
        off = _OFF
    levels = {level: _asking_for(level) for level, text in samples.items() if text != default}
    if levels and _names(default, "none", samples):  # only a level turns its thinking on
        on = levels[_nearest(_USUAL, levels)]
    else:
        named = (level for level in samples if _names(default, level, samples))
        levels.setdefault(next(named, _USUAL), on := _ON)
    return {"none": off, "on": on} | {level: levels[_nearest(level, levels)] for level in _LEVELS}


def _asking_for(level: str) -> Json:
    is_low = level in _LEVELS[: _LEVELS.index(_USUAL)]
    return _ON | {"reasoning_effort": level, "low_effort": is_low}  # the latter is Nemotron's


def _names(default: str, level: str, samples: dict[str, str]) -> bool:
    """Whether the default prompt has that word, and not just because every prompt does."""
    return level in default.lower() and not all(level in s.lower() for s in samples.values())


def _nearest(wanted: str, levels: dict[str, Json]) -> str:
    """Of two that are as near, the lower."""
    place = _LEVELS.index
    return min(levels, key=lambda level: (abs(place(level) - place(wanted)), place(level)))
