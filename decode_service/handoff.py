"""Obtains a prompt's state from a prefill worker."""

import torch

from splitserve.common.engine.sequence import Sequence
from splitserve.common.errors import HandoffError
from splitserve.common.rpc.messages import identity_to_proto, versions_to_proto
from splitserve.common.sampling.sampler import sample
from splitserve.common.spans import Span
from splitserve.common.transfer.link import Link
from splitserve.common.transfer.peers import Peer
from splitserve.common.worker.pull import Pull
from splitserve.common.worker.worker import Worker
from splitserve.protos.v1.inference_pb2 import Route
from splitserve.protos.v1.prefill_pb2 import Heartbeat, Open, Pages, PrefillRequest, ReadComplete
from splitserve.protos.v1.prefill_pb2_grpc import PrefillStub
from splitserve.protos.v1.transfer_pb2 import Lease


class Handoff:
    """Fills the blocks of a receiving sequence, samples its first token, and records the route."""

    def __init__(self, worker: Worker, sequence: Sequence, route: Route) -> None:
        self._worker = worker
        self._sequence = sequence
        self._route = route

    async def run(self, address: str, request_id: str) -> bool:
        """Returns once the owner has confirmed its lease. Otherwise raises `HandoffError`.

        The result is whether the pages are as precise as this worker's own.
        """
        worker, sequence = self._worker, self._sequence
        request = Open(
            request_id=request_id,
            versions=versions_to_proto(worker.credentials.versions),
            fingerprint=worker.credentials.fingerprint,
            identity=identity_to_proto(worker.engine.identity),
            prompt_token_ids=sequence.tokens,
            first_missing=sequence.computed,
            checkpoint=sequence.wanted_checkpoint,
        )
        async with worker.rank.peers.use(address) as peer:
            call = PrefillStub(peer.channel).Prefill()
            link = Link(call, PrefillRequest(heartbeat=Heartbeat()), worker.settings.peer_timeout)
            try:
                async with link.alive():
                    await link.send(PrefillRequest(open=request))
                    with await self._accept_lease(link, peer) as pull:
                        await self._read_prompt(link, pull)
                    await link.send(PrefillRequest(read_complete=ReadComplete()))
                    await link.receive("confirmed")
                return pull.exact
            finally:
                call.cancel()

    async def _accept_lease(self, link: Link[PrefillRequest], peer: Peer) -> Pull:
        lease: Lease = await link.receive("lease")
        versions, chosen = self._worker.credentials.versions, lease.protocol_version or 1
        if not versions.oldest <= chosen <= versions.newest:
            raise HandoffError(f"the owner chose protocol version {chosen}, outside {versions}")
        return Pull(self._worker, peer, lease, self._sequence)

    async def _read_prompt(self, link: Link[PrefillRequest], pull: Pull) -> None:
        worker, sequence, route = self._worker, self._sequence, self._route
        start = sequence.computed
        while start < sequence.prompt_length:
            pages: Pages = await link.receive("pages")
            if pages.stop > sequence.prompt_length:
                raise HandoffError(f"the owner announced {pages.stop} tokens, beyond the prompt")
            pull.start(Span(start, pages.stop), list(pages.blocks), list(pages.slots))
            start = pages.stop

        sequence.cached_tokens = min(pages.cached_tokens, sequence.prompt_length)
        route.prefill_worker = pull.lease.owner_id
        route.prefill_dp_rank = pull.lease.dp_rank
        route.transport = pull.transport
        route.transferred_bytes = pull.total_bytes
        # The logits came in the message, so the first token need not wait for the reads.
        self._sample_first_token(pages.logits)
        worker.loop.wake(sequence)
        await pull.finish(worker.settings.peer_timeout)
        route.transport = pull.transport  # it may have fallen back
        route.timings.transfer_ms = 1000 * pull.seconds

    def _sample_first_token(self, logits: bytes) -> None:
        engine, sequence = self._worker.engine, self._sequence
        if len(logits) != 4 * engine.limits.vocab_size:
            raise HandoffError(f"the owner sent {len(logits)} bytes of logits")
        assert sequence.sampling is not None
        row = torch.frombuffer(bytearray(logits), dtype=torch.float32)[None]
        sequence.append(*sample(engine.ops, row, [(sequence.sampling, sequence.prompt_length)]))
