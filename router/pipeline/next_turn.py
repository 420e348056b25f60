"""Computes the start of a chat's next prompt while its client runs a tool, or reads.

A reply comes back as text. Its tokens then often differ from those that were generated, and a
template may also rewrite it, or the turns before it. The cache would be of no use from there on.
Putting the generated tokens into the next prompt would make its output depend on what one router
remembers. Computing the expected prompt only fills the cache, so a wrong guess changes nothing.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from splitserve.common.base.errors import RequestError
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.router.core.conversation import Conversation, custom_arguments
from splitserve.router.core.events import (
    CallArguments,
    CallStart,
    ReplyEvent,
    ReplyUpdate,
    Text,
    Thinking,
)
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request, size_of
from splitserve.router.core.settings import NextTurnPrefill
from splitserve.router.pipeline.dispatch_request import Backend, DispatchRequest
from splitserve.router.pipeline.parse_queues import has_spare_thread, off_the_loop
from splitserve.router.pipeline.preparation import PreparedPrompt, prepare

MOST_AT_ONCE = 64
# A turn that comes early would only compute the same tokens again, so it waits up to this long.
WAIT_SECONDS = 2
_GIVE_UP_SECONDS = 60
_LOWEST_PRIORITY = 2**31 - 1


class NextTurns:
    def __init__(self, when: NextTurnPrefill) -> None:
        self._when = when
        self._under_way: dict[Hashable, asyncio.Task[None]] = {}

    async def wait_for(self, request: Request, backend: Backend) -> None:
        """Until what was begun for this turn is in the cache."""
        if self._under_way and isinstance(chat := request.input, Conversation):
            roles = [message["role"] for message in chat.messages]
            last = max((at for at, role in enumerate(roles) if role == "assistant"), default=0)
            if task := self._under_way.get(_key(request, backend, chat.messages[:last])):
                await asyncio.wait([task], timeout=WAIT_SECONDS)
                task.cancel()  # or it would only repeat this turn, which goes ahead of it

    def after(
        self,
        updates: AsyncGenerator[ReplyUpdate, None],
        request: Request,
        dispatch: DispatchRequest,
        backend: Backend,
    ) -> AsyncGenerator[ReplyUpdate, None]:
        """The same updates. Their end starts the work, if another turn is likely to follow."""
        chat = request.input
        if self._when == "never" or request.n > 1 or not isinstance(chat, Conversation):
            return updates
        goes_on = self._when == "always" or any(m["role"] == "assistant" for m in chat.messages)
        if chat.continue_final_message or not (goes_on or chat.tools):
            return updates

        return self._recorded(updates, _Turn(request, chat, dispatch, backend), goes_on)

    async def _recorded(
        self, updates: AsyncGenerator[ReplyUpdate, None], turn: "_Turn", goes_on: bool
    ) -> AsyncGenerator[ReplyUpdate, None]:
        async with aclosing(updates):
            async for update in updates:
                turn.events += update.events
                turn.tokens += update.token_ids
                if update.finishes_choice and (goes_on or CallStart in map(type, turn.events)):
                    self._start(turn)
                yield update

    def _start(self, turn: "_Turn") -> None:
        key = _key(turn.request, turn.backend, turn.chat.messages)
        if key not in self._under_way and len(self._under_way) < MOST_AT_ONCE:
            task = self._under_way[key] = asyncio.create_task(turn.prefill_next())
            task.add_done_callback(lambda _: self._under_way.pop(key))


@dataclass(slots=True)
class _Turn:
    request: Request
    chat: Conversation
    dispatch: DispatchRequest
    backend: Backend
    events: list[ReplyEvent] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    async def prefill_next(self) -> None:
        if not has_spare_thread(size := size_of(self.chat)):
            return
        with suppress(RequestError):  # the next turn then computes it, or meets the same error
            limits = self.backend.limits()
            if prompt := await off_the_loop(size, lambda: self._expected(limits)):
                await self._compute(prompt)

    def _expected(self, limits: Limits) -> PreparedPrompt | None:
        """The next prompt up to its first new text, unless this turn has left that in the cache."""
        reply = _as_message(self.events)
        past = [message for message in self.chat.messages if message["role"] == "assistant"]
        if past and not any(message.get("reasoning_content") for message in past):
            del reply["reasoning_content"]  # as this client does not send thinking back
        following = {"role": "tool" if reply["tool_calls"] else "user", "content": ""}
        chat = replace(
            self.chat,
            messages=[*self.chat.messages, reply, following],
            tool_choice="none",
            add_generation_prompt=None,
            continue_final_message=True,
        )
        request = Request(
            None,
            chat,
            cache_salt=self.request.salt,
            add_special_tokens=self.request.add_special_tokens,
        )
        [prompt] = prepare(request, self.backend.model, limits).prompts
        computed = self.dispatch.prompt + self.tokens[:-1]
        return None if prompt.tokens[: len(computed)] == computed else prompt

    async def _compute(self, prompt: PreparedPrompt) -> None:
        """Through a decode worker, as for any prompt, so that both sides then have its state."""
        timeline = self.dispatch.timeline
        dispatch = DispatchRequest(
            f"{self.dispatch.id}-next",
            prompt.tokens,
            SamplingParams(max_tokens=1),
            namespace=self.dispatch.namespace,
            priority=_LOWEST_PRIORITY,
            deadline=time.monotonic() + _GIVE_UP_SECONDS,
            timeline=timeline.sequel(),
            only_if_idle=True,
            images=prompt.images,
            share=self.dispatch.share,
        )
        computed = 0
        async with aclosing(self.backend.generate(dispatch).responses()) as responses:
            async for response in responses:
                computed = max(computed, response.route.computed_prompt_tokens)
        if timeline.metrics:
            timeline.metrics.next_turn_tokens.inc(computed)


def _key(request: Request, backend: Backend, messages: list[Json]) -> Hashable:
    """Of the messages before a reply. If two chats share one, the work is at worst wasted."""
    texts = tuple(message.get("content") or "" for message in messages)
    return request.model or backend.model.name, request.salt, hash(texts)


def _as_message(events: list[ReplyEvent]) -> Json:
    """As a client sends the reply back."""
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append((event, []))
        elif isinstance(event, CallArguments):
            calls[-1][1].append(event.text)
    return {
        "role": "assistant",
        "content": "".join(event.text for event in events if isinstance(event, Text)),
        "reasoning_content": "".join(e.text for e in events if isinstance(e, Thinking)),
        "tool_calls": [_as_call(start, "".join(pieces)) for start, pieces in calls],
    }


def _as_call(start: CallStart, text: str) -> Json:
    arguments = custom_arguments(text) if start.is_custom else text
    return {"id": start.id, "function": {"name": start.name, "arguments": arguments}}
