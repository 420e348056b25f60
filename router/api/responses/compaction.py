"""Shortens a conversation: the model's summary of it replaces its replies and results."""

from dataclasses import replace
from typing import Literal

from splitserve.common.base.errors import ContextLengthError
from splitserve.router.api.responses import answers
from splitserve.router.api.responses.bodies import ResponseBody
from splitserve.router.api.responses.ids import item_id
from splitserve.router.api.responses.items import ImagePart, MessageItem
from splitserve.router.api.responses.renderer import ResponseRenderer
from splitserve.router.core.events import ReplyUpdate, Text
from splitserve.router.core.request import Request
from splitserve.router.http.opaque import to_opaque
from splitserve.router.text.served_model import ServedModel

_SUMMARY_TOKENS = 4096
_ASK_FOR_SUMMARY = (
    "Summarise this conversation, so that you can go on from the summary alone. Keep the goal, "
    "what has been done and found, exact names and values that still matter, and what is left."
)


class CompactBody(ResponseBody):
    model: str
    """A served name."""
    stream: Literal[False] | None = None

    def request(self) -> Request:
        chat = self.conversation()
        # The tools stay in the prompt, so that it is still found in the cache.
        asking = [*chat.messages, {"role": "user", "content": _ASK_FOR_SUMMARY}]
        chat = replace(chat, messages=asking, tool_choice="none", thinking_budget=0)
        return self.request_for(chat, {"max_tokens": _SUMMARY_TOKENS}, fits_max_tokens=True)


class CompactionRenderer(ResponseRenderer):
    def __init__(self, body: CompactBody, request: Request, model: ServedModel) -> None:
        super().__init__(body, request, model, None)
        self._kept = [i for i in body.items if isinstance(i, MessageItem) and i.role != "assistant"]

    async def finish(self) -> None:
        """Refuses a summary that the context cut short, as it would lose history unnoticed."""
        response = self._response
        assert response.usage is not None
        if response.incomplete_details and response.usage.output_tokens < _SUMMARY_TOKENS:
            raise ContextLengthError(
                "input", "leaves too little room for a summary. Compact sooner"
            )

    def whole(self, last: ReplyUpdate) -> answers.Compaction:
        response, kept = self._response, self._kept
        output: list[answers.MessageOutput | answers.CompactionOutput] = [
            answers.MessageOutput(
                item_id("msg", response.id, index), "completed", m.role, [*_parts_of(m)]
            )
            for index, m in enumerate(kept)
        ]
        summary = to_opaque("".join(block.text for block in self.blocks if block.kind is Text))
        own_id = item_id("cmp", response.id, len(kept))
        output.append(answers.CompactionOutput(own_id, "completed", summary))
        return answers.Compaction(
            response.id, response.created_at, output, response.usage, response.splitserve
        )


def _parts_of(message: MessageItem) -> list[answers.InputText | answers.InputImage]:
    if isinstance(message.content, str):
        return [answers.InputText(message.content)]
    return [
        answers.InputImage(p.image_url) if isinstance(p, ImagePart) else answers.InputText(p.text)
        for p in message.content
    ]
