"""A minimal client for streamed OpenAI responses, for the terminal chat and the benchmarks."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from splitserve.common.base.errors import RequestError, UnavailableError

_SILENCE_SECONDS = 600


def stream_chunks(
    url: str, body: dict[str, Any], api_key: str | None = None, tls: ssl.SSLContext | None = None
) -> Iterator[dict[str, Any]]:
    """Closing the iterator closes the connection, which cancels the request."""
    data = json.dumps(body | {"stream": True}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS, context=tls) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise RequestError(chunk["error"]["message"])
                    yield chunk
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.UNAUTHORIZED:
            raise UnavailableError(f"{url} needs its API key. Give it with --api-key.") from None
        raise RequestError(_error_message(error)) from None
    except http.client.RemoteDisconnected:
        raise UnavailableError(
            f"{url} closed the connection without an answer. If it has TLS, use https://."
        ) from None
    except http.client.BadStatusLine:
        raise UnavailableError(
            f"{url} does not speak HTTP/1. Use the router's HTTP port."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UnavailableError(f"cannot reach {url} ({cause}). {_remedy(cause)}") from None
    raise UnavailableError(f"the response from {url} broke off.")


def _remedy(cause: object) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "Use a host that its certificate names, and give its authority with --tls-ca."
    if isinstance(cause, ssl.SSLError):
        return "If it has no TLS, use http://."
    return "Start `splitserve up`, or check the address."


def _error_message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{error.url} answered {error.code} {error.reason}"
