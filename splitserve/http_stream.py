"""A minimal client for streamed OpenAI responses, for the terminal chat and the benchmarks."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from splitserve.common.errors import RequestError, UnavailableError

_SILENCE_SECONDS = 600


def stream_chunks(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Closing the iterator closes the connection, which cancels the request."""
    data = json.dumps(body | {"stream": True}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise RequestError(chunk["error"]["message"])
                    yield chunk
    except urllib.error.HTTPError as error:
        raise RequestError(_error_message(error)) from None
    except http.client.RemoteDisconnected:
        raise UnavailableError(f"{url} closed the connection without an answer.") from None
    except http.client.BadStatusLine:
        raise UnavailableError(
            f"{url} does not speak HTTP/1. Use the router's HTTP port."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UnavailableError(
            f"cannot reach {url} ({cause}). Start `splitserve up`, or check the address."
        ) from None
    raise UnavailableError(f"the response from {url} broke off.")


def _error_message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{error.url} answered {error.code} {error.reason}"
