"""Publishes a replica's KV events in the clear, tokens included, for readers of vLLM's format.

A message is three ZMQ frames: a topic, an 8-byte big-endian sequence number, and a batch.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq

from splitserve.common.base.addresses import is_wildcard, join_address, numeric_host
from splitserve.common.base.errors import StartupError
from splitserve.common.cache.events import KVEventBatch, is_salted
from splitserve.common.config.settings import WorkerSettings

_MOST_QUEUED = 10_000
_LONGEST_SUBSCRIPTION = 1024


@dataclass(slots=True)
class EventPublisher:
    _socket: "zmq.Socket[bytes]"
    _topic: bytes
    is_private: bool
    _number: int = 0

    def publish(self, batch: KVEventBatch) -> None:
        # A reader can match a salted block only if it is told the salt, so it is told of neither.
        if events := [e for e in batch.events if self.is_private or not is_salted(e)]:
            payload = msgspec.msgpack.encode(msgspec.structs.replace(batch, events=events))
            self._socket.send_multipart([self._topic, self._number.to_bytes(8), payload])
            self._number += 1


@contextmanager
def publishing(
    settings: WorkerSettings, host: str, dp_rank: int
) -> Iterator[tuple[list[EventPublisher], str]]:
    """Those that the settings ask for, and the host:port of the one on the network, if any."""
    publishers, address = [], ""
    topic = settings.kv_events_topic
    if topic is None:
        pod = socket.gethostname() if is_wildcard(host) else host
        topic = f"kv@{pod}@{settings.served_model_name or settings.model}"
    with ExitStack() as stack:
        if (port := settings.kv_events_port) is not None:
            pub = stack.enter_context(_pub_socket())
            address = _bind_port(pub, host, port and port + dp_rank)
            publishers.append(EventPublisher(pub, topic.encode(), is_private=False))
        if (folder := settings.kv_events_dir) is not None:
            pub = stack.enter_context(_pub_socket())
            _bind_in_folder(pub, folder, dp_rank)
            publishers.append(EventPublisher(pub, topic.encode(), is_private=True))
        yield publishers, address


def endpoint_in(folder: Path, dp_rank: int) -> str:
    return f"ipc://{folder.absolute()}/{dp_rank}"


def _pub_socket() -> "zmq.Socket[bytes]":
    pub: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
    pub.setsockopt(zmq.SNDHWM, _MOST_QUEUED)
    pub.setsockopt(zmq.MAXMSGSIZE, _LONGEST_SUBSCRIPTION)
    pub.setsockopt(zmq.LINGER, 0)
    return pub


def _bind_port(pub: "zmq.Socket[bytes]", host: str, port: int) -> str:
    pub.setsockopt(zmq.IPV6, ":" in host)
    try:
        pub.bind(f"tcp://{join_address(numeric_host(host), port)}")
    except (zmq.ZMQError, OSError) as error:
        raise StartupError(
            f"cannot publish on port {port} of {host} ({error}). Change --kv-events-port."
        ) from None
    bound: str = pub.getsockopt_string(zmq.LAST_ENDPOINT)
    return join_address(host, int(bound.rpartition(":")[2]))


def _bind_in_folder(pub: "zmq.Socket[bytes]", folder: Path, dp_rank: int) -> None:
    try:
        if folder.stat().st_mode & 0o077:
            raise StartupError(f"--kv-events-dir: other users can enter {folder}. Use chmod 700.")
        pub.bind(endpoint_in(folder, dp_rank))
    except (zmq.ZMQError, OSError) as error:
        raise StartupError(
            f"cannot publish in {folder} ({error}). Change --kv-events-dir."
        ) from None
