"""A conversation in OpenAI's shape, with what other servers add to them."""

from typing import Annotated

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.openai.thinking import ThinkingFields
from splitserve.router.api.openai.tools import (
    CalledFunction,
    PastCall,
    Tool,
    ToolChoice,
    plain_choice,
)
from splitserve.router.core.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from splitserve.router.core.images import ImageFile, Part, content_of
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import Items, JsonObject

_MEDIA = {"audio": "audio", "video": "video", "file": "files"}
_USE_CONTINUE = "Set continue_final_message"
# Fields that would change the prompt on other servers, and what to do instead.
_UNSUPPORTED_IN_MESSAGES = {
    "audio": "This server takes no audio",
    "images": "Send each as a part of the type image_url",
    "tools": "Put them in the request's tools",
    "tool_responses": "Send each as a message with the role tool",
    "task": "Leave it out",
    "prefix": _USE_CONTINUE,
    "partial": _USE_CONTINUE,
}


class ImageUrl(JsonObject):
    url: str
    """A data: URL, or one on a host that --media-hosts lists."""


class ContentPart(JsonObject):
    type: str | None = None
    """text, image_url, refusal or thinking. Each has its value in the field of that name."""
    image_url: ImageUrl | str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    @property
    def is_thinking(self) -> bool:
        return self.type in ("thinking", "reasoning")

    def read(self, place: int) -> Part:
        # Some clients write every field of a part, with the unused ones empty.
        is_image = "image" in self.type if self.type else self.text is None
        if is_image and (image := self.image_url) is not None:
            return ImageFile.at(image if isinstance(image, str) else image.url)
        texts = [text for text in (self.thinking, self.text, self.refusal) if text is not None]
        has_text = self.type in (None, "text", "input_text", "output_text", "refusal")
        # vLLM lets a part go without a type, and tells it by its one key.
        kind = self.type or " ".join(self.model_extra or ())
        if media := next((name for word, name in _MEDIA.items() if word in kind), None):
            problem = f"has a part of the type {kind:.100}, and this server takes no {media}"
        elif "image" in kind:
            problem = "has an image without its image_url"
        elif not (has_text or self.is_thinking):
            problem = f"has a part of the unknown type {kind:.100}"
        elif not texts:
            problem = "has a part without its text"
        else:
            return "\n".join(dict.fromkeys(texts))
        raise InvalidRequestError("messages", f"message {place} {problem}")


class ChatMessage(JsonObject):
    role: str
    """system, developer, user, assistant, tool or function."""
    content: str | Items[ContentPart | str] | None = None
    """Parts are joined by newlines."""
    name: str | None = None
    refusal: str | None = None
    """Follows the content."""
    tool_calls: Items[PastCall] | None = None
    function_call: CalledFunction | None = None
    """The older form of a tool call."""
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Another name for reasoning_content."""
    thinking: str | None = None
    """And a third."""

    def plain(self, place: int) -> Json:
        for name, fix in _UNSUPPORTED_IN_MESSAGES.items():
            if (self.model_extra or {}).get(name):
                problem = f"message {place} has {name}, which is not supported. {fix}"
                raise InvalidRequestError("messages", problem)
        texts: list[Part] = []
        thoughts = [self.reasoning_content, self.reasoning, self.thinking]
        for part in [self.content] if isinstance(self.content, str) else self.content or ():
            if isinstance(part, str):
                texts.append(part)
            elif part.is_thinking:
                thoughts.append(str(part.read(place)))
            else:
                texts.append(part.read(place))
        if self.refusal:
            texts = [*filter(None, texts), self.refusal]
        calls = self.tool_calls or []
        # Some clients fill in both forms, with the same call.
        if self.function_call and self.function_call not in [call.function for call in calls]:
            calls = [*calls, PastCall(function=self.function_call)]
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": "\n".join(dict.fromkeys(filter(None, thoughts))),
            "tool_calls": [call.plain() for call in calls],
        }
        message = {"role": self.role, **content_of(texts)}
        return message | {name: value for name, value in optional.items() if value}


Messages = Annotated[list[ChatMessage], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class ChatFields(ThinkingFields):
    tools: Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)] | None = None
    """Functions that the assistant may call."""
    tool_choice: ToolChoice | None = None
    """Whether it must. Default: auto."""
    parallel_tool_calls: bool | None = None
    """Whether a reply may hold several calls. Default: true."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template, such as enable_thinking."""
    add_generation_prompt: bool | None = None
    """Open the assistant's turn. Default: unless the last message is continued."""
    continue_final_message: bool | None = None
    """Go on with the last message."""

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        return Conversation(
            [message.plain(place) for place, message in enumerate(messages)],
            [tool.plain() for tool in self.tools or ()],
            plain_choice(self.tool_choice or "auto"),
            self.parallel_tool_calls is not False,
            self.chat_template_kwargs or {},
            self.add_generation_prompt,
            bool(self.continue_final_message),
            self.effort(),
            self.budget(),
        )
