"""Fetches the images that a chat gives by URL, from the hosts that `--media-hosts` lists."""

import asyncio
from collections.abc import Collection

from yarl import URL

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.base.tasks import together
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.images import MAX_IMAGE_BYTES, MAX_IMAGE_BYTES_IN_ALL, ImageFile
from splitserve.router.text.served_model import ServedModel

FETCH_SECONDS = 20  # for all of a request's images
MAX_REDIRECTS = 4
_AT_ONCE = 8
_REDIRECTS = {301, 302, 303, 307, 308}


async def fetch_images(given: object, model: ServedModel) -> None:
    if not (isinstance(given, Conversation) and model.images):
        return
    if not (remote := [image for image in given.images if image.url]):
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
        names = {f"{url.host}:{url.port}", url.host if url.is_default_port() else None}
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
