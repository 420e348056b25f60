"""Turns a router's message into a request for the engine."""

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.engine.info import EngineInfo
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import MAX_CHOICES
from splitserve.common.scheduler.request import EngineRequest, RemoteState
from splitserve.common.wire.images import images_from_proto
from splitserve.common.wire.messages import read_sampling, share_from_proto
from splitserve.common.wire.namespace import read_namespace
from splitserve.protos.v1.decode_pb2 import DecodeRequest


def read_decode_request(message: DecodeRequest, info: EngineInfo) -> EngineRequest:
    if len(message.choices) > MAX_CHOICES:
        raise InvalidRequestError("n", f"must be at most {MAX_CHOICES}")
    info.limits.check_prompt(prompt := list(message.prompt_token_ids))
    grammar, remote = None, RemoteState("never", message.lender.tokens)
    if message.HasField("grammar"):
        given = message.grammar
        info.limits.check_ids(given.field, given.end_token_ids or [-1])
        ends = tuple(given.end_token_ids)
        grammar = Grammar(info.vocabulary, given.definition, ends, given.field)
    if message.prefill.address:
        remote = RemoteState(
            "always" if message.prefill.always else "unless_cached", remote.lendable
        )
    return EngineRequest(
        prompt,
        read_sampling(message),
        read_namespace(message, info.identity.fingerprint),
        choices={one.index: list(one.output_token_ids) for one in message.choices} or {0: []},
        priority=message.priority,
        resumed=message.resumed,
        grammar=grammar,
        remote=remote,
        stable_tokens=message.stable_tokens,
        images=images_from_proto(message.images, len(prompt)),
        share=share_from_proto(message.tenant),
    )
