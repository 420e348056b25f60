"""What a worker remembers of its replies, for a router that takes one over."""

import pytest

from splitserve.decode_service import transcripts
from splitserve.decode_service.transcripts import Transcripts
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse

pytestmark = pytest.mark.anyio

SCORED = DecodeResponse(token_ids=[7], logprobs=[{"logprob": -1}]).SerializeToString()


def call(kept, key, brought=(), sent=1):
    request = DecodeRequest(reply_key=key, choices=[{"output_token_ids": brought}])
    with kept.recording(request) as record:
        for _ in range(sent):
            record(SCORED)
    return kept.read(key)


async def test_a_later_call_keeps_the_logprobs_of_the_tokens_that_it_brings():
    kept = Transcripts()
    assert call(kept, b"a") == [SCORED]
    assert call(kept, b"a", [7]) == [SCORED] * 2
    assert call(kept, b"a", [7]) == [DecodeResponse(token_ids=[7]).SerializeToString(), SCORED]
    assert call(kept, b"a") == [SCORED]


async def test_the_oldest_go_first_and_none_can_push_out_all_the_others(monkeypatch):
    monkeypatch.setattr(transcripts, "KEPT_BYTES", 5000)
    monkeypatch.setattr(transcripts, "LONGEST_BYTES", 2000)
    kept, keys = Transcripts(), [b"a", b"b", b"c"]
    for key in keys:
        assert len(call(kept, key, sent=1000)) < 50
    assert [bool(kept.read(key)) for key in keys] == [False, True, True]
