"""What a replica's leader asks of its ranks. Only the leader decides, so ranks stay in lockstep."""

from typing import Self

import msgspec
from msgspec.structs import replace

from splitserve.common.cache.pool import Copy
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.disk.pages import FileMapping
from splitserve.common.runner.block_tables import Extension, TableCopies, TableRows
from splitserve.common.runner.phases import ProfiledStep
from splitserve.common.scheduler.step import Chunk, StepSize
from splitserve.common.transfer.pairing import BlockMapping


class _Command(msgspec.Struct, tag=True, frozen=True):
    pass


class RunStep(_Command, frozen=True):
    """A follower keeps the sequences' blocks, so a message does not grow with their length."""

    chunks: list[Chunk]  # without their tables
    rows: list[int]  # of each table of each chunk
    extensions: list[Extension]
    padded: StepSize
    profiled: ProfiledStep | None = None

    @classmethod
    def of(
        cls, chunks: list[Chunk], sent: TableRows, padded: StepSize, profiled: ProfiledStep | None
    ) -> Self:
        rows, extensions = sent.update([table for chunk in chunks for table in chunk.tables])
        bare = [replace(chunk, tables=()) for chunk in chunks]
        return cls(bare, rows.tolist(), extensions, padded, profiled)

    def whole_chunks(self, received: TableCopies) -> list[Chunk]:
        """Once for each step, in order."""
        tables = received.update(self.rows, self.extensions)
        count = len(tables) // max(1, len(self.chunks))
        return [
            replace(chunk, tables=tuple(tables[n * count : (n + 1) * count]))
            for n, chunk in enumerate(self.chunks)
        ]


class Grant(_Command, frozen=True):
    """Answered once readers may take the blocks."""

    lease_id: str
    blocks: list[list[int]]  # by cache group


class Revoke(_Command, frozen=True):
    lease_id: str


class Fetch(_Command, frozen=True):
    """Answered with a `ReadResult`, once the rank has its part."""

    address: str
    lease: bytes  # the protobuf message
    mappings: list[BlockMapping]


class ReadFiles(_Command, frozen=True):
    """Of the disk cache. Answered with what is wrong with any, once the rank has its part."""

    mappings: list[FileMapping]


class CaptureFile(_Command, frozen=True):
    """Answered once the rank no longer needs the blocks."""

    mapping: FileMapping


class WriteFile(_Command, frozen=True):
    """What was last captured. Answered with why it could not."""

    unfinished: str


class MakeCopies(_Command, frozen=True):
    copies: list[Copy]


class ReleaseMemory(_Command, frozen=True):
    """Answered once the rank's cache takes no memory."""


class RestoreMemory(_Command, frozen=True):
    """Answered with the shard, as peers can read it from then on."""


class LoadAdapter(_Command, frozen=True):
    """Answered with the modules of it that the rank has no use for, or with why it is unfit."""

    adapter: Adapter
    slot: int


class StageWeights(_Command, frozen=True):
    """Answered with `Staged`."""

    source: str


class Staged(msgspec.Struct, frozen=True):
    identity: Identity | None = None
    problem: str = ""


class ConfirmWeights(_Command, frozen=True):
    """Answered with `Staged`, which says if the staged ones can no longer be read."""


class SwitchWeights(_Command, frozen=True):
    """To those that are staged. Answered once the rank can step again."""

    identity: Identity


class DropWeights(_Command, frozen=True):
    """Those that are staged."""


class CloseGate(_Command, frozen=True):
    """Answered once the replica has no request, and computes none."""

    patience: float
    aborts: bool


class OpenGate(_Command, frozen=True):
    pass


class Control(_Command, frozen=True):
    """From rank 0 to the other replicas' leaders. A drain is answered when it is over."""

    request: bytes  # the protobuf message


class AskToDrain(_Command, frozen=True):
    """To rank 0, from a rank that got SIGTERM."""


class ProposeStep(_Command, frozen=True):
    """From one replica's leader to the others that it shares experts with."""

    leader: int
    size: StepSize


_OfWeights = StageWeights | ConfirmWeights | SwitchWeights | DropWeights
OfFiles = ReadFiles | CaptureFile | WriteFile
Call = Grant | Fetch | ReleaseMemory | RestoreMemory | LoadAdapter | OfFiles | _OfWeights
Order = CloseGate | OpenGate | _OfWeights  # from rank 0 to the replicas' leaders
Command = RunStep | MakeCopies | Revoke | Call
LeaderCommand = ProposeStep | Control | AskToDrain | Order
