"""Has a worker obey its copy of the fleet's catalog: which weights to run, and whether to run.

The catalog says only what should be so. A worker that has restarted, or has missed a change,
therefore needs no other help. Each replica has one, and that of replica 0 directs them all.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import NoReturn

from splitserve.common.base.errors import InvalidRequestError, OverloadedError, RequestError
from splitserve.common.base.tasks import to_the_end, together
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.engine.gate import Gate
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.wire.catalog import SLEEP, WEIGHTS, Catalog, must_switch, offers_in
from splitserve.common.worker.commands import (
    CloseGate,
    ConfirmWeights,
    DropWeights,
    OpenGate,
    Order,
    Staged,
    StageWeights,
    SwitchWeights,
)
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica
from splitserve.protos.v1.worker_pb2 import CatalogEntry, ControlRequest, Hold, Weights

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class Orders:
    def __init__(
        self,
        leader: Rank,
        replica: Replica,
        loop: EngineLoop,
        residency: Residency,
        lifecycle: Lifecycle,
    ) -> None:
        self.catalog = Catalog()
        self.gate = Gate()
        self.obeyed = 0  # the catalog's `orders`, when it last dealt with them
        self.problems: dict[str, str] = {}  # by the name of an order: why it could not obey
        self._original = loop.info.identity.fingerprint
        self._rank = leader
        self._replica = replica
        self._loop = loop
        self._residency = residency
        self._lifecycle = lifecycle
        self._staged: Identity | None = None
        self._is_asleep = False
        self._staging = asyncio.Lock()
        self._is_due = asyncio.Event()
        self._in_turn = asyncio.Condition()

    def merge(self, entries: Iterable[CatalogEntry]) -> None:
        self.catalog.merge(entries)
        if self.catalog.orders != self.obeyed:
            self._is_due.set()

    async def settled(self) -> None:
        """For a caller that has changed the catalog itself."""
        self._is_due.set()
        async with self._in_turn:
            await self._in_turn.wait_for(lambda: self.obeyed == self.catalog.orders)

    async def keep_obeying(self) -> NoReturn:
        """Raises if the ranks could not switch, as they may then disagree."""
        while True:
            try:
                async with asyncio.timeout(_RETRY_SECONDS if self.problems else None):
                    await self._is_due.wait()
            except TimeoutError:
                logger.info("Trying again, as it %s", " and ".join(self.problems.values()))
            self._is_due.clear()
            async with self._in_turn:
                self.obeyed, self.problems = self.catalog.orders, await self._obey()
                self._in_turn.notify_all()

    @asynccontextmanager
    async def staging(self, source: str) -> AsyncIterator[Weights]:
        """Keeps those weights ready while the block lasts."""
        try:  # the router may have given the last update up before word of that has come
            await asyncio.wait_for(self._staging.acquire(), self._rank.settings.peer_timeout)
        except TimeoutError:
            busy = f"{self._rank.worker_id} is in the midst of another update"
            raise OverloadedError(busy) from None
        with ExitStack() as turn:
            turn.callback(self._is_due.set)
            turn.callback(self._staging.release)
            async with self._in_turn:
                fingerprint = (await to_the_end(self._stage(source), turn.close)).fingerprint
            yield Weights(fingerprint=fingerprint, original=fingerprint == self._original)

    async def apply(self, order: Order) -> list[Staged]:
        """To this replica alone."""
        match order:
            case CloseGate():
                await self.gate.close(order.patience, order.aborts)
                await self._loop.finish_steps()
            case OpenGate():
                self.gate.open()
            case StageWeights() | ConfirmWeights():
                return await self._replica.ask_every_rank(order, Staged)
            case DropWeights():
                await self._replica.ask_every_rank(order, None)
            case SwitchWeights():
                await self._replica.ask_every_rank(order, None)
                self._residency.clear()
                self._loop.clear_cache()
        return []

    async def _obey(self) -> dict[str, str]:
        catalog, problems = self.catalog, {}
        weights, hold, sleeps = catalog.weights, catalog.hold, catalog.sleeps
        if hold is not None:
            await self._close_gates(hold)
        try:
            if weights is not None and self._lacks(weights):
                await self._switch(weights)
        except InvalidRequestError as error:
            problems[WEIGHTS] = f"cannot load the fleet's weights: {error}"
            logger.warning("%s", problems[WEIGHTS])
        if self._staged and not self._staging.locked():
            await self._drop()
        try:
            if sleeps != self._is_asleep:
                await self._lifecycle.control(
                    ControlRequest(suspend=True) if sleeps else ControlRequest(resume=True)
                )
                self._is_asleep = sleeps
        except RequestError as error:
            problems[SLEEP] = f"cannot {'sleep' if sleeps else 'wake up'}: {error}"
        if hold is None:
            await self._everywhere(OpenGate())
        return problems

    def _lacks(self, weights: Weights) -> bool:
        present = self._loop.info.identity.fingerprint
        return must_switch(weights, present, self._original)

    async def _switch(self, weights: Weights) -> None:
        identity = self._staged
        if identity is None or identity.fingerprint != weights.fingerprint:
            identity = await self._stage(weights.source)
        if identity.fingerprint != weights.fingerprint:
            raise InvalidRequestError("weight_dir", "they have changed since the update")
        await self._close_gates(weights.hold)
        # That may have taken long, and a rank may be about to drop the old ones before it loads.
        await self._check(await self._everywhere(ConfirmWeights()), weights.source)
        await self._everywhere(SwitchWeights(identity))
        self._staged = None
        logger.info("%s now has the weights %s", self._rank.worker_id, identity.version)

    async def _stage(self, source: str) -> Identity:
        self._staged = None
        answers = await self._everywhere(StageWeights(source))
        identities = {answer.identity for answer in answers if answer.identity}
        if len(identities) > 1:
            answers.append(Staged(problem="it differs between nodes"))
        await self._check(answers, source)
        [self._staged] = [identity] = identities
        return identity

    async def _check(self, answers: list[Staged], source: str) -> None:
        if problems := [answer.problem for answer in answers if answer.problem]:
            await self._drop()
            field = "offers" if offers_in(source) else "weight_dir"
            raise InvalidRequestError(field, problems[0])

    async def _drop(self) -> None:
        self._staged = None
        await self._everywhere(DropWeights())

    async def _close_gates(self, hold: Hold) -> None:
        """Replicas compute each other's experts, so none may switch until all are empty."""
        patience = self._rank.settings.drain_timeout * (hold.mode == Hold.MODE_WAIT)
        await self._everywhere(CloseGate(patience, aborts=hold.mode == Hold.MODE_ABORT))

    async def _everywhere(self, order: Order) -> list[Staged]:
        channel, others = self._rank.channel, self._rank.leaders[1:]
        calls = (channel.call(rank, order, list[Staged]) for rank in others)
        return [one for answers in await together([self.apply(order), *calls]) for one in answers]
