"""How much of a sequence's past a layer keeps. Layers that agree on it form a cache group."""

from dataclasses import dataclass

from splitserve.common.base.spans import Span

_CHUNKED = "chunked_local_attention"


@dataclass(frozen=True, slots=True)
class Retention:
    """What planners and routers need to know of a group. `scheduler/groups` has its behaviour."""

    kind: str  # as vLLM's KV events name it
    lookback: int | None = None  # how many of the latest positions it may need, if not all
    paged: bool = True  # an entry for each token, in blocks. Otherwise one state, in a slot

    @property
    def is_chunked(self) -> bool:
        return self.kind == _CHUNKED

    def needed(self, stop: int) -> Span:
        """The positions whose entries a sequence needs to go on after `stop` tokens."""
        if self.lookback is None:
            return Span(0, stop)
        reach = stop % (self.lookback + 1) if self.is_chunked else self.lookback
        return Span(max(0, stop - reach), stop)


FULL = Retention("full_attention")
RECURRENT = Retention("mamba", lookback=1, paged=False)


def sliding_window(window: int) -> Retention:
    """The window counts a query's own position."""
    return Retention("sliding_window", window - 1)


def chunked_window(size: int) -> Retention:
    """A query sees the positions since the latest multiple of `size`."""
    return Retention(_CHUNKED, size - 1)
