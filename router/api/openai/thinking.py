"""The ways to ask for more or less thinking."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.openai.unsupported import OF_THINKING_OPTIONS
from splitserve.router.core.conversation import Effort
from splitserve.router.http.bodies import WHOLE, JsonObject

_NO_BUDGET = -1
Budget = Annotated[int, Field(ge=_NO_BUDGET, lt=2**31), WHOLE]


class ThinkingOptions(JsonObject):
    unsupported = OF_THINKING_OPTIONS

    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    """As reasoning_effort."""
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    """Whether the model thinks."""
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    """The same."""
    budget_tokens: Budget | None = Field(
        None, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )
    """As thinking_token_budget."""

    def level(self) -> Effort | Literal["on"] | None:
        if self.enabled is False or self.type == "disabled":
            return "none"
        return self.effort or ("on" if self.enabled or self.type else None)


class ThinkingFields(JsonObject):
    reasoning_effort: Effort | None = None
    """none turns thinking off. Any other turns it on, at the template's nearest level."""
    thinking_token_budget: Budget | None = None
    """The thinking is closed after this many tokens. -1 is no limit."""
    reasoning: ThinkingOptions | None = None
    """Both, as an object."""
    thinking: ThinkingOptions | None = None
    """Another name of reasoning."""

    def effort(self) -> Effort | Literal["on"] | None:
        given = {"reasoning_effort": self.reasoning_effort} | {
            field: options.level() for field, options in self._options().items()
        }
        asked = {field: level for field, level in given.items() if level}
        if "none" in asked.values() and len(set(asked.values())) > 1:
            first, *others = asked
            raise InvalidRequestError(first, f"contradicts {' or '.join(others)}")
        return min(asked.values(), key=lambda level: level == "on", default=None)

    def budget(self) -> int | None:
        given = [self.thinking_token_budget, *(o.budget_tokens for o in self._options().values())]
        return min((b for b in given if b is not None and b != _NO_BUDGET), default=None)

    def _options(self) -> dict[str, ThinkingOptions]:
        given = {"reasoning": self.reasoning, "thinking": self.thinking}
        return {field: options for field, options in given.items() if options}
