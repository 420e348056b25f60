"""The ways to ask for more or less thinking, as variables of the chat template."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import AliasChoices, Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.openai.messages import ChatFields
from splitserve.router.api.openai.unsupported import OF_THINKING_OPTIONS
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.errors import UnsupportedFieldError
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import Body, JsonObject
from splitserve.router.text.chat_template import ChatTemplate
from splitserve.router.text.markup import THINK_END, THINKING_SWITCHES
from splitserve.router.text.served_model import ServedModel

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_USUAL: Effort = "medium"  # OpenAI's default, and so however a model thinks when left to itself
_LEVELS = ("low", "high")


class ThinkingOptions(JsonObject):
    unsupported = OF_THINKING_OPTIONS

    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    """As reasoning_effort."""
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    """Whether the model thinks."""
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    """The same."""

    def level(self) -> Effort | None:
        if self.enabled is False or self.type == "disabled":
            return "none"
        return self.effort or (_USUAL if self.enabled or self.type else None)


class ThinkingFields(ChatFields, Body):
    reasoning_effort: Effort | None = None
    """none turns thinking off, and medium on. Other levels need a template that takes them."""
    reasoning: ThinkingOptions | None = None
    """The same, as an object."""
    thinking: ThinkingOptions | None = None
    """Another name of reasoning."""

    def for_model(self, model: ServedModel) -> Self:
        if not (asked := dict(self._efforts())):
            return self
        if "none" in asked.values() and len(set(asked.values())) > 1:
            first, *others = asked
            raise InvalidRequestError(first, f"contradicts {' or '.join(others)}")
        field = next((name for name, level in asked.items() if level != _USUAL), next(iter(asked)))
        variables = _variables(field, asked[field], model, self.chat_template_kwargs or {})
        return self.model_copy(update={"chat_template_kwargs": variables})

    def _efforts(self) -> Iterator[tuple[str, Effort]]:
        if self.reasoning_effort:
            yield "reasoning_effort", self.reasoning_effort
        for field, options in (("reasoning", self.reasoning), ("thinking", self.thinking)):
            if options and (level := options.level()):
                yield field, level


def _variables(field: str, effort: Effort, model: ServedModel, given: Json) -> Json:
    """A template ignores variables that it does not know, so a sample shows what they do."""
    if (template := model.chat_template) is None:
        return given
    variables = (
        dict.fromkeys(THINKING_SWITCHES, effort != "none") | {"reasoning_effort": effort} | given
    )
    sample = _sample(template, variables)
    if sample is None:
        raise UnsupportedFieldError(field, f"this model's chat template does not take {effort!r}")
    thinks = model.thinks and not sample.rstrip().endswith(THINK_END)
    if effort == "none":
        if thinks:
            raise UnsupportedFieldError(field, "this model's chat template leaves thinking on")
    elif all(_sample(template, variables | {"reasoning_effort": e}) == sample for e in _LEVELS):
        if not thinks:
            raise UnsupportedFieldError(field, "this model does not think, so it takes only 'none'")
        if effort != _USUAL:
            raise UnsupportedFieldError(
                field, f"this model's chat template has no levels. Use 'none' or {_USUAL!r}"
            )
    return variables


def _sample(template: ChatTemplate, variables: Json) -> str | None:
    hello = Conversation([{"role": "user", "content": "Hello."}], template_kwargs=variables)
    try:
        return template.render(hello)
    except InvalidRequestError:
        return None
