"""Where a prompt's start can come from beside the replica's memory: a lender, or the disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from splitserve.common.disk.tier import DiskTier
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.engine.inbound import Inbound
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.transfer.pull import Puller
from splitserve.protos.v1.prefill_pb2 import Lender


@dataclass(frozen=True, slots=True)
class PrefixSources:
    _puller: Puller
    _disk: DiskTier | None

    def expecting(self, request: EngineRequest) -> EngineRequest:
        """So that it is admitted to `borrow` if the disk has more of it than the memory."""
        if self._disk is None or request.remote.handoff != "never":
            return request
        files = self._disk.find(request, request.prompt + next(iter(request.choices.values())), 0)
        lendable = max([request.remote.lendable, *(file.stop for file in files[-1:])])
        return replace(request, remote=replace(request.remote, lendable=lendable))

    async def borrow(self, inbound: Inbound, lender: Lender, request_id: str) -> None:
        """From whichever has more. It only saves work, so it never fails."""
        files = (
            self._disk.find(inbound.request, inbound.tokens, inbound.start) if self._disk else []
        )
        if self._disk and files and files[-1].stop > lender.tokens:
            await self._disk.fill(inbound, files)
        elif lender.address:
            await self._puller.borrow(inbound, lender.address, request_id)
        else:
            inbound.abandon()

    async def keep_prompt(self, handle: RequestHandle) -> None:
        """Without waiting for the end of a long reply."""
        if self._disk:
            await handle.first_token()
            self._disk.keep(handle.request, handle.request.prompt)

    @contextmanager
    def keeping(self, handle: RequestHandle) -> Iterator[None]:
        """Has the disk keep what later prompts are likely to start with, however it ends."""
        try:
            yield
        finally:
            if self._disk:
                for tokens in handle.likely_prefixes():
                    self._disk.keep(handle.request, tokens)
