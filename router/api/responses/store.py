"""Stored responses: their format, whose they are, and how a request takes up their items.

Each holds its whole history, so that it can be continued after earlier ones are gone.
"""

import hashlib
from contextlib import suppress
from functools import partial

from msgspec import Raw, Struct
from msgspec.json import decode, encode
from pydantic import TypeAdapter

from splitserve.common.base.errors import InvalidRequestError, UnavailableError
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES
from splitserve.router.api.responses import answers
from splitserve.router.api.responses.ids import response_of
from splitserve.router.api.responses.items import AnyItem, Item, ItemReference
from splitserve.router.api.responses.storage import MemoryStorage, Record, Storage
from splitserve.router.core.errors import TooLargeError
from splitserve.router.core.json_input import ValueCounter
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.pipeline.parse_queues import parsed

# With the format's version. A router does not find the records of another.
_KEY_PREFIX = "splitserve:response:1:"
_MOST_BYTES = 4 * MAX_MESSAGE_BYTES  # of a record, and of all that one request takes from the store
_BYTES_PER_TOKEN = 8  # roughly
_ITEMS = TypeAdapter(list[Item])

NOT_STORED = "is not stored. It has expired or was deleted, or belongs to another key or router"


class PreviousResponseError(InvalidRequestError):
    def __init__(self, response_id: str) -> None:
        super().__init__("previous_response_id", f"{response_id!r:.200} {NOT_STORED}")


class _Identified(Struct):
    id: str


class _Outputs(Struct):
    output: list[Raw]


def open_storage(settings: FrontendSettings) -> Storage:
    seconds = settings.response_store_seconds
    if settings.response_store is None:
        return MemoryStorage(int(settings.response_store_gb * 2**30), seconds)
    # Late, as few routers need it and it is slow to import.
    from splitserve.router.api.responses.redis_storage import RedisStorage

    return RedisStorage(settings.response_store, seconds)


class ResponseStore:
    """One request's view of the store, which has only the responses of its tenant or key."""

    def __init__(self, storage: Storage, owner: str) -> None:
        self._storage = storage
        self._owner = owner
        self.bytes_read = 0

    async def save(self, items: list[AnyItem], size: int, response: answers.Response) -> bool:
        """Whether it could, as a reply is worth having either way. `size` is that of the items."""
        assert response.usage is not None

        def write() -> Record:
            history = [*items, *_ITEMS.validate_json(encode(response.output))]
            return {
                "response": encode(response),
                "history": _ITEMS.dump_json(history, exclude_none=True),
            }

        record = await parsed(size + response.usage.output_tokens * _BYTES_PER_TOKEN, write)
        if sum(map(len, record.values())) <= _MOST_BYTES:
            with suppress(UnavailableError):
                return await self._storage.put(self._key(response.id), record)
        return False

    async def get(self, response_id: str) -> bytes | None:
        return await self._read(response_id, "response")

    async def delete(self, response_id: str) -> bool:
        return await self._storage.delete(self._key(response_id))

    async def history(self, response_id: str) -> list[AnyItem]:
        """Its input and its output."""
        if (data := await self._read(response_id, "history")) is None:
            raise PreviousResponseError(response_id)
        return await _read_items(data, "previous_response_id")

    async def resolve(self, items: list[AnyItem]) -> list[AnyItem]:
        """With each reference replaced by its item."""
        if not (wanted := [item.id for item in items if isinstance(item, ItemReference)]):
            return items
        outputs: dict[str, Raw] = {}
        found = []
        for item_id in wanted:
            if item_id not in outputs and (data := await self.get(response_of(item_id))):
                outputs |= await parsed(len(data), partial(_outputs_by_id, data))
            if item_id not in outputs:
                raise InvalidRequestError("input", f"the item {item_id!r:.200} {NOT_STORED}")
            found.append(outputs[item_id])
            self._count(len(found[-1]))  # again, as many references may name one item
        resolved = iter(await _read_items(encode(found), "input"))
        return [next(resolved) if isinstance(item, ItemReference) else item for item in items]

    async def _read(self, response_id: str, part: str) -> bytes | None:
        data = await self._storage.get(self._key(response_id), part)
        self._count(len(data or b""))
        return data

    def _count(self, size: int) -> None:
        self.bytes_read += size
        if self.bytes_read > _MOST_BYTES:
            raise TooLargeError("input", f"may take {_MOST_BYTES} bytes from the store at most")

    def _key(self, response_id: str) -> str:
        return _KEY_PREFIX + hashlib.sha256(encode([self._owner, response_id])).hexdigest()


def _outputs_by_id(response: bytes) -> dict[str, Raw]:
    items = decode(response, type=_Outputs).output
    return {decode(item, type=_Identified).id: item for item in items}


async def _read_items(data: bytes, field: str) -> list[AnyItem]:
    def read() -> list[AnyItem]:
        ValueCounter(field).feed(data)
        return _ITEMS.validate_json(data)

    return await parsed(len(data), read)
