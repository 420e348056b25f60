"""Where a client's calls go, and what each of them carries."""

import math
import os
import threading
from pathlib import Path
from typing import Any

import grpc

from splitserve.client.requests import checked_timeout
from splitserve.common.base.addresses import is_loopback
from splitserve.common.base.errors import UnavailableError
from splitserve.common.config.settings import clean_secret, variable_name
from splitserve.common.rpc.bearer import bearer_metadata
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub

TlsOption = bool | str | os.PathLike[str]

_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,  # the logprobs of a long prompt are large
    # So that a call without a timeout ends when its server has vanished.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    # A router that restarts is found again within a second.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}


class Connection:
    """The base of `Client` and `AsyncClient`. The first call opens its channel."""

    _grpc: Any  # `grpc` or `grpc.aio`

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        model: str | None = None,
        api_key: str | None = None,
        tls: TlsOption = False,
        timeout: float | None = None,
        resume_timeout: float = 30,
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise ValueError("address: give the router's gRPC port as host:port, and not a URL")
        try:
            key = clean_secret(api_key or os.environ.get(variable_name("api_key")) or None)
        except ValueError as error:
            raise ValueError(f"api_key: {error}") from None
        self._address = address
        self._model = model or ""
        self._metadata = bearer_metadata(key) if key else ()
        self._credentials = _credentials(tls)
        self._timeout = checked_timeout(timeout)
        if not 0 <= resume_timeout < math.inf:
            raise ValueError("resume_timeout: must be 0 or more seconds")
        self._resume_timeout = resume_timeout
        self._channel: Any = None  # made late, since one of `grpc.aio` binds to the running loop
        self._is_closed = False
        self._lock = threading.Lock()

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("the client is closed")
            if self._channel is None:
                self._channel = self._open_channel()
                self._stub = InferenceStub(self._channel)
        request.model = request.model or self._model
        call = getattr(self._stub, method)
        return call(request, timeout=timeout or self._timeout, metadata=self._metadata)

    def _open_channel(self) -> Any:
        is_local = is_loopback(self._address.rpartition(":")[0].strip("[]"))
        options = [*_CHANNEL_OPTIONS.items(), ("grpc.enable_http_proxy", int(not is_local))]
        if self._credentials is None:
            return self._grpc.insecure_channel(self._address, options)
        return self._grpc.secure_channel(self._address, self._credentials, options)


def _credentials(tls: TlsOption) -> grpc.ChannelCredentials | None:
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    if b"CERTIFICATE-----" not in (authority := Path(tls).read_bytes()):
        raise ValueError(f"tls: {tls} holds no certificate in PEM")
    return grpc.ssl_channel_credentials(authority)
