"""Turns what --prefill-workers or --decode-workers says into addresses."""

import asyncio
import logging
import socket

from splitserve.common.base.addresses import join_address, split_address
from splitserve.router.core.settings import DNS_SCHEME

logger = logging.getLogger(__name__)

# The resolver has answered that there is no such name, as for a Service without ready pods.
_NO_RECORDS = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


class AddressSource:
    """One entry of a list of workers: an address, or a name that stands for all of its own."""

    def __init__(self, entry: str) -> None:
        self.entry = entry
        self.is_name = entry.startswith(DNS_SCHEME)
        self.addresses = [] if self.is_name else [entry]
        self.problem: str | None = None

    async def refresh(self) -> None:
        """A resolver that fails says nothing about the workers, so they stay as they were."""
        host, port = split_address(self.entry.removeprefix(DNS_SCHEME))
        problem = None
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
            self.addresses = sorted({join_address(str(record[4][0]), port) for record in found})
        except OSError as error:
            problem = f"does not resolve ({error.strerror})"
            if error.errno in _NO_RECORDS:
                self.addresses = []
            if problem != self.problem:
                logger.warning("%s %s", self.entry, problem)
        self.problem = problem
