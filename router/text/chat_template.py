"""Renders conversations with a checkpoint's template, and leaves nothing out of the prompt."""

import json
from dataclasses import replace
from pathlib import Path

from splitserve.common.base.errors import InvalidRequestError, RequestError, StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.json_input import Json
from splitserve.router.text.effort import effort_variables
from splitserve.router.text.final_message import continued_prompt
from splitserve.router.text.history import adapt
from splitserve.router.text.outline import ChatOutline
from splitserve.router.text.template_sandbox import (
    TemplateCrashError,
    TemplateError,
    TemplateRefusalError,
    TemplateSandbox,
)
from splitserve.router.text.template_traits import TemplateProber
from splitserve.router.text.thinking_formats import THINK_TAGS, find_thinking_format
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats import FALLBACK_FORMAT, find_tool_format
from splitserve.router.text.tool_formats.base import ToolFormat


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        source_for_tools: str | None = None,
        tool_format: str = "auto",
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """A named `tool_format` is for a template that writes no calls itself."""
        try:
            plain = for_tools = TemplateSandbox(source, special_tokens)
            if source_for_tools is not None:
                for_tools = TemplateSandbox(source_for_tools, special_tokens)
        except TemplateError as error:
            raise _unusable(str(error)) from None
        self.source = source + (source_for_tools or "")
        thinking = find_thinking_format(self.source)
        without_tools = TemplateProber(plain, False, thinking)
        with_tools = TemplateProber(for_tools, True, thinking)
        self.thinking_format = without_tools.traits.thinking_format
        self.shows_thinking = (
            thinking != THINK_TAGS or thinking.start in without_tools.sample_thinking()
        )
        self.sample_call = with_tools.sample_call()
        found = find_tool_format(tool_format, self.sample_call, with_tools.sample_prompt())
        self.tool_format = found.for_tokenizer(tokenizer) if found and tokenizer else found
        self._plain, self._for_tools = (
            _PromptRenderer(prober, self.tool_format or FALLBACK_FORMAT)
            for prober in (without_tools, with_tools)
        )
        self._efforts = effort_variables(self._sample)

    def render(self, chat: Conversation) -> str:
        if effort := chat.reasoning_effort:
            variables = self._efforts[effort] | chat.template_kwargs
            chat = replace(chat, reasoning_effort=None, template_kwargs=variables)
        try:
            return (self._for_tools if chat.tools else self._plain).render(chat)
        except TemplateRefusalError as error:
            raise InvalidRequestError("messages", f"the chat template {error}") from None
        except TemplateCrashError as error:
            if not chat.template_kwargs:
                raise RequestError(
                    f"the server's chat template {error}. Give --chat-template a correct one."
                ) from error
            problem = f"with these, the chat template {error}"
        self.render(replace(chat, template_kwargs={}))  # raises if they are not the cause
        raise InvalidRequestError("chat_template_kwargs", problem)

    def _sample(self, variables: Json) -> str | None:
        hello = Conversation([{"role": "user", "content": "Hello."}], template_kwargs=variables)
        try:
            return self._plain.render(hello)
        except TemplateError:
            return None


class _PromptRenderer:
    def __init__(self, prober: TemplateProber, call_format: ToolFormat) -> None:
        self._sandbox = prober.sandbox
        self._traits = traits = replace(prober.traits, call_format=call_format)
        # Messages are rearranged only if the template would not otherwise take them whole.
        self._tries = list(dict.fromkeys([traits.as_sent(), traits, traits.as_plain_turns()]))
        self._check_usable(prober.tools)

    def render(self, chat: Conversation) -> str:
        messages, tools = chat.messages_for_template(), [t.for_template() for t in chat.tools]
        if not chat.continue_final_message:
            opens_turn = {"add_generation_prompt": chat.add_generation_prompt is not False}
            return self._render_all(messages, tools, chat.template_kwargs | opens_turn)
        *before, last = messages
        is_reply = last["role"] == "assistant"
        if is_reply and "name" in last and "assistant" in self._traits.nameless_roles:
            raise TemplateRefusalError("has no place for the name of a message that is continued")
        variables = chat.template_kwargs | {"add_generation_prompt": False}
        return continued_prompt(
            last,
            self._traits,
            lambda final: self._render_all([*before, final], tools, variables, continued=True),
        )

    def _check_usable(self, tools: list[Json]) -> None:
        outline = ChatOutline([{"role": "user", "content": "Hello."}], tools, self._traits)
        variables = adapt(outline.messages, outline.tools, self._traits)
        try:
            prompt = self._sandbox.render(variables | {"add_generation_prompt": True})
        except TemplateError as error:
            raise _unusable(f"fails on a simple chat (it {error})") from None
        if '"chat_template"' in prompt:
            raise _unusable("is not a template but a JSON file that holds one")
        if outline.missing_from(prompt):
            raise _unusable("is not a template over `messages`: it leaves out what the user says")

    def _render_all(
        self, messages: list[Json], tools: list[Json], variables: Json, continued: bool = False
    ) -> str:
        """In the first arrangement of which the template leaves nothing out."""
        outline, errors = ChatOutline(messages, tools, self._traits), []
        for traits in self._tries:
            try:
                marks = self._sandbox.render(
                    variables | adapt(outline.messages, outline.tools, traits)
                )
                if continued and (end := outline.messages[-1]["content"].strip()):
                    marks = "".join(marks.rpartition(end)[:2]) or marks
                if missing := outline.missing_from(marks):
                    raise TemplateRefusalError(f"cannot express {missing}")
                return self._sandbox.render(variables | adapt(messages, tools, traits))
            except TemplateError as error:
                errors.append(error)
        raise next(
            (error for error in errors if isinstance(error, TemplateRefusalError)), errors[-1]
        )


def load_template(
    checkpoint: Checkpoint,
    override: Path | None,
    special_tokens: dict[str, str],
    tool_format: str,
    tokenizer: Tokenizer,
) -> ChatTemplate | None:
    sources = (
        _own_sources(checkpoint) if override is None else {"default": _read_template(override)}
    )
    if "default" not in sources:
        return None
    source, for_tools = sources["default"], sources.get("tool_use")
    return ChatTemplate(source, special_tokens, for_tools, tool_format, tokenizer)


def _own_sources(checkpoint: Checkpoint) -> dict[str, str]:
    files = {
        "default": checkpoint.folder / "chat_template.jinja",
        "tool_use": checkpoint.folder / "additional_chat_templates" / "tool_use.jinja",
    }
    from_files = {name: _read_template(path) for name, path in files.items() if path.is_file()}
    if "default" in from_files:
        return from_files
    for name in ("chat_template.json", "tokenizer_config.json"):
        found = checkpoint.read_json(name).get("chat_template")
        entries = found if isinstance(found, list) else [{"name": "default", "template": found}]
        sources = {
            str(entry.get("name")): entry["template"]
            for entry in entries
            if isinstance(entry, dict) and isinstance(entry.get("template"), str)
        }
        if "default" in sources:
            return sources | from_files
    return {}


def _unusable(problem: str) -> StartupError:
    return StartupError(f"the chat template {problem}. Give --chat-template a correct Jinja file.")


def _read_template(path: Path) -> str:
    if not path.is_file():  # a pipe could not be read by each process that needs it
        raise StartupError(f"{path} is not a regular file. Give --chat-template a Jinja file.")
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot read the chat template {path} ({error}). Give --chat-template a UTF-8 file."
        ) from None
