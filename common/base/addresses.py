"""Listening addresses."""

import errno
import ipaddress
import socket
from dataclasses import dataclass

from splitserve.common.base.errors import StartupError


@dataclass(frozen=True, slots=True)
class Endpoints:
    """Where a running service can be reached from this machine."""

    grpc: str
    http: str | None = None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def reachable_host(host: str) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def is_wildcard(host: str) -> bool:
    return reachable_host(host) != host


def as_seen_from(address: str, known: str) -> str:
    """A wildcard in an address that a service gave us means the host at which we reached it."""
    host, _, port = address.rpartition(":")
    return f"{known.rpartition(':')[0]}:{port}" if is_wildcard(host.strip("[]")) else address


def numeric_host(host: str) -> str:
    """For ZMQ, which binds to no name."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return str(socket.getaddrinfo(host, None, family)[0][4][0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, flag: str, host_flag: str = "--host") -> socket.socket:
    """The host `::` means every address of either family, as it does for gRPC."""
    both = host == "::" and socket.has_dualstack_ipv6()
    bound = "0.0.0.0" if host == "::" and not both else host
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    try:
        return socket.create_server((bound, port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"port {port} on {host} is in use. Free it, or pick another with {flag}."
        else:
            problem = (
                f"cannot listen on {join_address(host, port)} ({error.strerror}). "
                f"Change {' or '.join(dict.fromkeys([host_flag, flag]))}."
            )
        raise StartupError(problem) from None
