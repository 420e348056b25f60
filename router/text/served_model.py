"""What the router knows of a model: its name, how it reads text, and its defaults."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import config_digest, tokenizer_digest
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.chat_template import ChatTemplate, load_template
from splitserve.router.text.markup import THINK_END
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_formats import find_tool_format
from splitserve.router.text.tool_formats.base import ToolFormat


class _EndOfSequence(BaseModel):
    eos_token_id: int | list[int] | None = None

    def ids(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []


class _ModelConfig(_EndOfSequence):
    text_config: _EndOfSequence | None = None  # beside a vision or audio tower

    def ids(self) -> list[int]:
        return super().ids() + (self.text_config.ids() if self.text_config else [])


class _GreedyConfig(_EndOfSequence):
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class _GenerationConfig(_GreedyConfig):
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    config_digest: bytes
    tokenizer_digest: bytes
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    tool_format: ToolFormat | None = None
    thinks: bool = False

    @classmethod
    def load(cls, settings: ServingSettings) -> "ServedModel":
        checkpoint = Checkpoint.locate(settings.model, settings.revision)
        tokenizer = Tokenizer.load(checkpoint)
        special_tokens = _special_tokens(checkpoint)
        named_format = find_tool_format(settings.tool_format, tokenizer)
        template = load_template(checkpoint, settings.chat_template, special_tokens, named_format)
        sample_call = template.sample_call if template else ""
        config = parse_config(_ModelConfig, checkpoint.read_json("config.json"), "config.json")
        file = "generation_config.json"
        values = checkpoint.read_json(file)
        # Without sampling, the sampling values were never in use and may be anything.
        schema = _GreedyConfig if values.get("do_sample") is False else _GenerationConfig
        generation = parse_config(schema, values, file)
        # Checkpoints disagree about where the end of a turn is declared, so every place counts.
        eos_ids = {*config.ids(), *generation.ids()}
        if (eos := tokenizer.token_id(special_tokens.get("eos_token", ""))) is not None:
            eos_ids.add(eos)
        return cls(
            name=settings.name,
            config_digest=config_digest(checkpoint),
            tokenizer_digest=tokenizer_digest(checkpoint),
            tokenizer=tokenizer,
            chat_template=template,
            eos_ids=frozenset(eos_ids),
            sampling_defaults=generation.model_dump(exclude={"eos_token_id"}, exclude_none=True),
            tool_format=find_tool_format(settings.tool_format, tokenizer, sample_call),
            thinks=tokenizer.added_id(THINK_END) is not None
            or bool(template and template.shows_thinking),
        )


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}. Older checkpoints store each as an object."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in checkpoint.read_json(file).items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                tokens[name] = content
    return tokens
