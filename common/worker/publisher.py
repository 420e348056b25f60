"""Publishes a replica's KV events over ZMQ."""

import asyncio
import time

import msgspec
import zmq

from splitserve.common.cache.events import Batch, Journal
from splitserve.common.errors import StartupError
from splitserve.common.rpc.addresses import join_address, numeric_host

# A subscriber that lags by more misses batches, sees the gap, and asks for a snapshot.
_MOST_QUEUED = 10_000
_LONGEST_SUBSCRIPTION = 1024


class Publisher:
    def __init__(self, journal: Journal, host: str, port: int, topic: str, dp_rank: int) -> None:
        self.next_number = 0
        self._journal = journal
        self._topic = topic.encode()
        self._dp_rank = dp_rank
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        self._socket.setsockopt(zmq.SNDHWM, _MOST_QUEUED)
        self._socket.setsockopt(zmq.MAXMSGSIZE, _LONGEST_SUBSCRIPTION)
        self._socket.setsockopt(zmq.LINGER, 0)
        try:
            self._socket.bind(f"tcp://{join_address(numeric_host(host), port)}")
        except (zmq.ZMQError, OSError) as error:
            raise StartupError(
                f"cannot publish on port {port} of {host} ({error}). Change --kv-events-port."
            ) from None
        bound: str = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = join_address(host, int(bound.rpartition(":")[2]))
        journal.on_news = lambda: asyncio.get_running_loop().call_soon(self.flush)
        journal.cleared()  # for a subscriber that knew an earlier process at this address

    def flush(self) -> None:
        if (events := self._journal.take()) and not self._socket.closed:
            payload = msgspec.msgpack.encode(Batch(time.time(), events, self._dp_rank))
            self._socket.send_multipart([self._topic, self.next_number.to_bytes(8), payload])
            self.next_number += 1

    def close(self) -> None:
        self._journal.on_news = None
        self._socket.close()
