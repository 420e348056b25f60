"""The one place where a cache namespace enters or leaves a request's message.

A peer skips fields that it does not know, and would then share blocks that it must not. So a new
field here needs a new protocol version. See `handshake`.
"""

from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.protos.v1 import prefill_pb2
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.prefill_pb2 import Open


def write_namespace(namespace: CacheNamespace, message: DecodeRequest | Open) -> None:
    message.cache_salt = namespace.salt
    if adapter := adapter_to_proto(namespace.adapter):
        message.adapter.CopyFrom(adapter)


def read_namespace(message: DecodeRequest | Open, weights: bytes) -> CacheNamespace:
    """The weights are the receiver's own, whatever the sender believes."""
    return CacheNamespace(weights, message.cache_salt, adapter_from_proto(message.adapter))


def adapter_to_proto(adapter: Adapter | None) -> prefill_pb2.Adapter | None:
    return (
        None
        if adapter is None
        else prefill_pb2.Adapter(digest=adapter.digest, source=adapter.source)
    )


def adapter_from_proto(message: prefill_pb2.Adapter) -> Adapter | None:
    return Adapter(message.digest, message.source) if message.digest else None
