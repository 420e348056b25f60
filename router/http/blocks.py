"""A reply as a row of blocks: runs of thinking, runs of text, and calls.

An API of this kind streams each block as a start, its pieces and an end.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from splitserve.router.core.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Finish,
    ReplyUpdate,
    Text,
    Thinking,
)
from splitserve.router.core.json_input import Json
from splitserve.router.http.generation import ReplyRenderer, server_sent_event

BlockKind = type[Text | Thinking | CallArguments]


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind  # of the events that extend it
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False  # it has ended, and was neither cut short nor malformed

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockRenderer(ReplyRenderer):
    """Of one choice. Each abstract method returns server-sent events."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._has_begun = False
        # Of the open block. They are read for every token, so they are kept here.
        self._kind: BlockKind | None = None
        self._pieces: list[str] = []

    @abstractmethod
    def begin(self, first: ReplyUpdate) -> bytes: ...

    @abstractmethod
    def open(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend(self, text: str) -> bytes: ...

    @abstractmethod
    def close(self, block: Block) -> bytes: ...

    @abstractmethod
    def conclude(self, last: ReplyUpdate, finish: Finish) -> None:
        """Notes what `end_stream` and `whole` need."""

    def stream(self, update: ReplyUpdate) -> bytes:
        events: list[Any] = update.events
        if len(events) == 1 and type(events[0]) is self._kind:  # as for nearly every token
            self._pieces.append(text := events[0].text)
            return self.extend(text)
        sent = [] if self._has_begun else [self.begin(update)]
        self._has_begun = True
        for event in update.events:
            match event:
                case Text() | Thinking() | CallArguments():
                    if type(event) is not self._kind:
                        sent += self._end_block(), self._begin_block(type(event))
                    self._pieces.append(event.text)
                    sent.append(self.extend(event.text))
                case CallStart():
                    sent += self._end_block(), self._begin_block(CallArguments, event)
                case CallEnd():
                    sent.append(self._end_block(event.is_complete))
                case Finish():
                    if not self.blocks:  # clients read the first without looking
                        sent.append(self._begin_block(Text))
                    sent.append(self._end_block(event.reason != "length"))
                    self.conclude(update, event)
        return b"".join(sent)

    def collect(self, update: ReplyUpdate) -> None:
        self.stream(update)

    def _begin_block(self, kind: BlockKind, call: CallStart | None = None) -> bytes:
        self.blocks.append(block := Block(len(self.blocks), kind, call))
        self._kind, self._pieces = kind, block.pieces
        return self.open(block)

    def _end_block(self, is_complete: bool = True) -> bytes:
        if self._kind is None:
            return b""
        self._kind, self.blocks[-1].is_complete = None, is_complete
        return self.close(self.blocks[-1])


def event_line(name: str) -> bytes:
    return b"event: %b\n" % name.encode()


def named_event(content: Json) -> bytes:
    return event_line(content["type"]) + server_sent_event(content)
