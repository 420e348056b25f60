"""TLS files, tried at start so that a mistake in them is not first seen as a failed handshake."""

import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

from splitserve.common.base.errors import StartupError

# Peers are dialled by IP addresses that no certificate could know, so all go by this name.
SERVICE_NAME = "splitserve.internal"


@dataclass(frozen=True, slots=True)
class Tls:
    """In PEM. With an authority, the other end must show a certificate from it."""

    chain: bytes
    key: bytes = field(repr=False)
    authority: bytes | None = None

    @classmethod
    def for_clients(cls, cert: Path, key: Path) -> Self:
        _presenting(ssl.PROTOCOL_TLS_SERVER, cert, key, "--tls")
        return cls(cert.read_bytes(), key.read_bytes())

    @classmethod
    def between_services(cls, cert: Path, key: Path, authority: Path) -> Self:
        server = _presenting(ssl.PROTOCOL_TLS_SERVER, cert, key, "--service-tls")
        client = _presenting(ssl.PROTOCOL_TLS_CLIENT, cert, key, "--service-tls")
        for end in (server, client):
            _trust(end, authority, "--service-tls-ca")
        try:
            _shake_hands(client, server, SERVICE_NAME)
        except ssl.SSLError as error:
            cause = getattr(error, "verify_message", error.reason).rstrip(".")
            raise StartupError(
                f"--service-tls-cert: the other services would refuse {cert} ({cause}). Use a "
                f"current certificate from --service-tls-ca for the DNS name {SERVICE_NAME}, "
                "for both server and client use."
            ) from None
        return cls(cert.read_bytes(), key.read_bytes(), authority.read_bytes())


def trusting(certificates: Path, flag: str) -> ssl.SSLContext:
    """For a client that is given an authority, or the server's own certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    _trust(context, certificates, flag)
    return context


def certified_hosts(cert: Path, key: Path) -> list[str]:
    """The names and addresses under which clients accept the certificate now."""
    client = trusting(cert, "--tls-cert")
    client.check_hostname = False
    try:
        seen = _shake_hands(client, _presenting(ssl.PROTOCOL_TLS_SERVER, cert, key, "--tls"), None)
    except ssl.SSLError:
        return []
    return [name for kind, name in seen.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]


def _presenting(protocol: int, cert: Path, key: Path, flags: str) -> ssl.SSLContext:
    def refuse_passphrase() -> NoReturn:
        raise StartupError(f"{flags}-key: {key} is encrypted. Give a key without a passphrase.")

    # By itself first, so as to blame the right file.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), cert, f"{flags}-cert")
    _check_readable(key, f"{flags}-key")
    context = ssl.SSLContext(protocol)
    try:
        context.load_cert_chain(cert, key, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason == "EE_KEY_TOO_SMALL":
            problem = f"{flags}-cert: the key of {cert} is too short. Use 2048 bits or more."
        else:
            problem = (
                f"{flags}-key: {key} is not the private key of the first certificate in {cert}. "
                "Give that key, in PEM."
            )
        raise StartupError(problem) from None
    return context


def _trust(context: ssl.SSLContext, certificates: Path, flag: str) -> None:
    _check_readable(certificates, flag)
    try:
        context.load_verify_locations(certificates)
    except ssl.SSLError:
        raise StartupError(
            f"{flag}: {certificates} holds no certificate. Give one in PEM."
        ) from None
    context.verify_mode = ssl.CERT_REQUIRED


def _check_readable(path: Path, flag: str) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        # PEM text in place of a path may be a private key.
        shown = "the file" if "-----BEGIN" in str(path) else path
        raise StartupError(
            f"{flag}: cannot read {shown} ({error.strerror}). Give the path of a readable PEM file."
        ) from None


def _shake_hands(
    client: ssl.SSLContext, server: ssl.SSLContext, name: str | None
) -> dict[str, Any]:
    """In memory. Returns the server's certificate as the client saw it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    for end in ends * 3:  # no version of TLS takes more round trips
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert() or {}
