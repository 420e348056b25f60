"""Counts the bytes of chats' images, and fetches those on the hosts that `--media-hosts` lists."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from yarl import URL

from splitserve.common.base.errors import InvalidRequestError, OverloadedError
from splitserve.common.base.tasks import together
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.images import (
    MAX_HELD_IMAGE_BYTES,
    MAX_IMAGE_BYTES,
    MAX_IMAGE_BYTES_IN_ALL,
    ImageFile,
)
from splitserve.router.text.served_model import ServedModel

FETCH_SECONDS = 20  # for all of a request's images
MAX_REDIRECTS = 4
_AT_ONCE = 8
_REDIRECTS = {301, 302, 303, 307, 308}


def images_in(given: object) -> list[ImageFile]:
    return given.images if isinstance(given, Conversation) else []


class HeldImages:
    """A request keeps its files until it ends, as it may have to start again on another worker."""

    def __init__(self) -> None:
        self._total, self._by_input = 0, Counter[int]()

    @contextmanager
    def of(self, given: object) -> Iterator[None]:
        try:
            self.add(given, sum(len(image.data) for image in images_in(given)))
            yield
        finally:
            self._total -= self._by_input.pop(id(given), 0)

    def add(self, given: object, size: int) -> None:
        if self._total + size > MAX_HELD_IMAGE_BYTES:
            raise OverloadedError(f"the router is full: it holds {self._total} bytes of images")
        self._total += size
        self._by_input[id(given)] += size


async def fetch_images(given: object, model: ServedModel, held: HeldImages) -> None:
    if not (model.images and (remote := [image for image in images_in(given) if image.url])):
        return
    for image in remote:
        _allowed(image.url, model.media_hosts)
    import aiohttp  # most routers never need it

    room = MAX_IMAGE_BYTES_IN_ALL

    async def fetch(image: ImageFile) -> None:
        nonlocal room
        url, data = _allowed(image.url, model.media_hosts), bytearray()
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and (to := response.headers.get("Location")):
                    url = _allowed(to, model.media_hosts, base=url)
                    continue
                if response.status != 200:
                    raise _refusal(f"got the status {response.status} from {url.host}")
                async for piece in response.content.iter_any():
                    held.add(given, len(piece))
                    data += piece
                    if (room := room - len(piece)) < 0 or len(data) > MAX_IMAGE_BYTES:
                        limits = f"{MAX_IMAGE_BYTES} bytes, or {MAX_IMAGE_BYTES_IN_ALL} in all"
                        raise _refusal(f"gives over {limits}")
                image.data, image.url = bytes(data), ""
                return
        raise _refusal(f"has over {MAX_REDIRECTS} redirects")

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_AT_ONCE),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
    )
    try:
        async with session, asyncio.timeout(FETCH_SECONDS):
            await together(map(fetch, remote))
    except TimeoutError:
        raise _refusal(f"took over {FETCH_SECONDS} s to fetch") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise _refusal(f"cannot be fetched ({type(error).__name__})") from None


def _allowed(text: str, hosts: Collection[str], base: URL | None = None) -> URL:
    """The parser that judges a URL is the one that then connects, so they cannot disagree."""
    try:
        url = base.join(URL(text)) if base else URL(text)
        ports = [f":{url.port}", *[""] * url.is_default_port()]
        names = {f"{host}{port}" for host in (url.host, url.raw_host) if host for port in ports}
    except ValueError:
        raise _refusal("is not valid") from None
    if url.scheme not in ("http", "https") or names.isdisjoint(hosts):
        raise _refusal(
            f"leads to {url.host_port_subcomponent!r:.200}, which --media-hosts does not list. "
            "Send the image inline, as a data: URL"
        )
    return url


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError("messages", f"an image's URL {problem}")
