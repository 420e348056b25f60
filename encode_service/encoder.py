"""An encoder's model: a vision tower, which follows the fleet's weights."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NoReturn

import torch

from splitserve.common.base.addresses import is_loopback
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity, weights_digest
from splitserve.common.checkpoint.random_weights import RandomWeights
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EncoderSettings
from splitserve.common.device.device import choose_device
from splitserve.common.device.gpu_memory import explaining_exhaustion
from splitserve.common.engine.image_features import ImageFeatures
from splitserve.common.engine.loading import load_rank_ops
from splitserve.common.engine.model_source import Files, as_served
from splitserve.common.models.adapters import Adapters
from splitserve.common.models.loader import Loader
from splitserve.common.models.tower import Tower
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.scheduler.sizing import weight_dtype
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.towers import require_vision
from splitserve.common.transfer.offered_tensors import OfferReader
from splitserve.common.wire.catalog import Catalog, must_switch, offers_in

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class Encoder:
    def __init__(self, settings: EncoderSettings) -> None:
        """It blocks while it loads."""
        checkpoint, mesh = Checkpoint.locate(settings.model, settings.revision), Mesh()
        self._settings = settings
        self._spec = spec = read_spec(checkpoint.read_json("config.json"))
        self._vision = require_vision(checkpoint, settings.language_model_only)
        device = choose_device(settings, mesh.rank, mesh.local_ranks)
        device.activate()
        self._ops = load_rank_ops(settings, mesh, device, spec)
        is_real = settings.load_format != "random"
        self.identity = as_served(settings, spec, Identity.of(checkpoint, is_real))
        self.numerics = f"{self._ops.name}/{weight_dtype(settings, spec)}"
        self.catalog, self.problem = Catalog(), ""
        self.has_orders = asyncio.Event()
        self._original = self.identity.fingerprint
        self._tower = self._load(checkpoint.weight_files() if is_real else None)
        thread = ThreadPoolExecutor(1, "tower", device.activate)
        limits = int(settings.image_cache_gb * GIB), settings.step_timeout
        self.features = ImageFeatures(lambda: self._tower, thread.submit, *limits)

    async def follow_weights(self) -> NoReturn:
        """While it has other weights than a worker, that worker encodes for itself."""
        settings = self._settings
        offers = OfferReader(settings.transport, is_loopback(settings.host), settings.peer_timeout)
        while True:
            await self.has_orders.wait()
            self.has_orders.clear()
            try:
                await self._obey(offers)
                self.problem = ""
            except (StartupError, OSError) as error:
                self.problem = f"cannot load the fleet's weights: {error}"
                logger.warning("The encoder %s", self.problem)
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.has_orders.set)
            finally:
                await offers.close()

    async def _obey(self, offers: OfferReader) -> None:
        wanted = self.catalog.weights
        if wanted is None or not must_switch(wanted, self.identity.fingerprint, self._original):
            return
        files: Files
        if addresses := offers_in(wanted.source):
            files = await offers.open(addresses)
        else:
            files = await asyncio.to_thread(lambda: Checkpoint.locate(wanted.source).weight_files())
        tower = await asyncio.to_thread(self._load, files)
        # Afterwards, so that it shows any change during the load.
        if isinstance(files, list):
            digest = await asyncio.to_thread(weights_digest, files)
        else:
            await offers.confirm()
            digest = files.digest
        identity = as_served(self._settings, self._spec, replace(self.identity, weights=digest))
        if identity.fingerprint != wanted.fingerprint:
            raise StartupError("they have changed since the update.")
        self._tower, self.identity = tower, identity
        logger.info("The encoder now has the weights %s", identity.version)

    def _load(self, files: Files | None) -> Tower:
        ops, mesh = self._ops, Mesh()
        weights = RandomWeights(ops.device) if files is None else Weights(files, lambda _: None)
        dtype = getattr(torch, weight_dtype(self._settings, self._spec))
        load = Loader(weights, ops, dtype, mesh.partition, Collectives(ops, mesh), Adapters(ops), 0)
        with explaining_exhaustion(ops.device, "the vision tower", "Choose another --first-gpu."):
            return Tower(load, self._vision, self._spec)
