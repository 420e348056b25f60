"""What a replica's leader asks of its ranks. Only the leader decides, so ranks stay in lockstep."""

import msgspec

from splitserve.common.engine.step import Chunk, StepSize
from splitserve.common.transfer.reader import Wanted


class _Command(msgspec.Struct, tag=True, frozen=True):
    pass


class RunStep(_Command, frozen=True):
    chunks: list[Chunk]
    padded: StepSize


class Grant(_Command, frozen=True):
    """Answered once readers may take the blocks and the state slots."""

    lease_id: str
    blocks: list[int]
    slots: list[int]


class Revoke(_Command, frozen=True):
    lease_id: str


class Fetch(_Command, frozen=True):
    """Answered with a `Receipt`, once the rank has its part."""

    address: str
    lease: bytes  # the protobuf message
    wanted: list[Wanted]


class Propose(_Command, frozen=True):
    """From one replica's leader to the others that it shares experts with."""

    leader: int
    size: StepSize


Command = RunStep | Grant | Revoke | Fetch
