"""The one place where a cache namespace enters or leaves a request's message.

A peer skips fields that it does not know, and would then share blocks that it must not. So a new
field here needs a new protocol version. See `handshake`.
"""

from splitserve.common.cache.namespace import CacheNamespace
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.prefill_pb2 import Open


def write_namespace(namespace: CacheNamespace, message: DecodeRequest | Open) -> None:
    message.cache_salt = namespace.salt


def read_namespace(message: DecodeRequest | Open, weights: bytes) -> CacheNamespace:
    """The weights are the receiver's own, whatever the sender believes."""
    return CacheNamespace(weights, message.cache_salt)
