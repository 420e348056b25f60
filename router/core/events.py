"""A reply, as the pipeline gives it to every API: an ordered stream of typed events.

These are made for every token, so they are structs, which the garbage collector need not track.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from splitserve.protos.v1.inference_pb2 import Route, TokenLogprobs, Usage

FinishReason = Literal["stop", "length", "tool_calls"]


class Text(Struct, gc=False):
    """More of the answer, or before that of an echoed prompt. Never empty."""

    text: str


class Thinking(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    index: int  # among the choice's calls
    id: str
    name: str
    is_custom: bool = False


class CallArguments(Struct, gc=False):
    """More of the latest call's JSON object, or of a custom tool's text."""

    index: int
    text: str


class CallEnd(Struct, gc=False):
    """Follows each call's arguments. Those of an incomplete call are never valid JSON."""

    index: int
    is_complete: bool  # or else it was cut short, or is malformed


class PromptTokens(Struct, gc=False):
    """More of a prompt that is echoed, scored or asked for. It all comes before the output."""

    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # if scored. That of the prompt's first token is empty.
    text_offsets: Sequence[int]  # if echoed with logprobs
    is_first: bool


class Finish(Struct, gc=False):
    """A choice's last event."""

    reason: FinishReason
    stop_string: str | None = None  # if one ended it


ReplyEvent = Text | Thinking | CallStart | CallArguments | CallEnd | PromptTokens | Finish


class ReplyUpdate(Struct, gc=False):
    """One choice's next events, and the tokens that brought them about.

    Tokens are not events, as the two do not line up: text lags while it could still turn out to
    be a stop string or a call, and a marker is tokens with no text.
    """

    choice: int
    events: list[ReplyEvent]
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()  # of each token, if they were asked for
    finishes_choice: bool = False  # its last event is a `Finish`
    thinking_tokens: int = 0  # of the choice so far, with the markers
    request_id: str = ""
    created: int = 0  # when the request first came, in seconds since 1970
    is_replayed: bool = False  # the client had it before it resumed, so only a renderer needs it
    usage: Usage | None = None  # of the whole request: in the last update, and others if asked
    route: Route | None = None  # in the last update alone
