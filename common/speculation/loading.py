"""Builds what `--speculate` asks for. A drafter lives whole on each replica's leader."""

import pkgutil
from dataclasses import replace

from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.checkpoint.random_weights import RandomWeights
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.gpu_memory import explaining_exhaustion
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.runner.runner import Model, Runner, RunnerConfig
from splitserve.common.sampling.params import NO_ROUTES
from splitserve.common.scheduler.cache_manager import CacheManager
from splitserve.common.spec.model import HIDDEN_STATES
from splitserve.common.spec.topology import Partition
from splitserve.common.speculation.depth import DepthPolicy
from splitserve.common.speculation.drafter import Drafter
from splitserve.common.speculation.methods import METHODS, POOL_PREFIX, Draft
from splitserve.common.speculation.ngram import NgramProposer
from splitserve.common.speculation.proposer import Proposer
from splitserve.common.speculation.speculator import Speculator


class LoadedDraft:
    """Its weights. They come first, as the cache gets the memory that is left."""

    def __init__(
        self, settings: EngineSettings, draft: Draft, target: Decoder, load: Loader, rows: int
    ) -> None:
        """`load` is the target's. `rows` is the most that a step has."""
        ops, spec, is_real = load.ops, draft.spec, settings.load_format != "random"
        load = replace(
            load.without_adapters(), routes=None, vision=None
        )  # its drafts are only guesses
        own = whole = replace(load, partition=Partition(), collectives=Collectives(ops, Mesh()))
        self._spec = spec
        # Pages are of use only to the same method with the same weights.
        self.fingerprint = draft.method.encode()
        self._ids: Tensor | None = None
        self.model: Model
        try:
            if checkpoint := draft.checkpoint:
                files = checkpoint.weight_files() if is_real else []
                weights = Weights(files, lambda _: None) if is_real else RandomWeights()
                own = replace(whole, weights=weights)
                self.fingerprint += Identity.of(checkpoint, is_real).fingerprint
            with explaining_exhaustion(ops.device, "the drafter", "Use a smaller one, or ngram."):
                if name := METHODS[draft.method].head:
                    head = pkgutil.resolve_name(name)(own, spec, target, whole, rows)
                    self.model, self._ids = head, head.token_ids
                    target.on_hidden_states = head.store_hidden_states
                else:
                    self.model = Decoder(own, spec.model)
        except StartupError as error:
            raise StartupError(f"--speculate {settings.speculate}: {error}") from None

    def drafter(
        self, config: RunnerConfig, storage: Storage, cache: CacheManager, policy: DepthPolicy
    ) -> Drafter:
        spec, is_head = self._spec, bool(self._spec.hidden_state_layers)
        own = replace(
            config,
            max_logit_rows=config.max_sequences,
            vocab_size=spec.vocab_size,
            shares_experts=False,
            looks_back=is_head,
            routes=NO_ROUTES,
            vision=None,
        )
        pools = {name: POOL_PREFIX + name for name in spec.model.pools.values()}
        pools |= {HIDDEN_STATES: HIDDEN_STATES} if is_head else {}
        runner = Runner(own, self.model, storage, pools)
        return Drafter(self.model.ops, runner, cache, policy, self._ids, config.vocab_size)


def make_speculator(
    settings: EngineSettings,
    draft: LoadedDraft | None,
    config: RunnerConfig,
    storage: Storage,
    cache: CacheManager,
) -> Speculator:
    policy = DepthPolicy()
    proposer: Proposer = draft.drafter(config, storage, cache, policy) if draft else NgramProposer()
    return Speculator(proposer, policy, settings.speculate_tokens, not settings.speculate_always)
