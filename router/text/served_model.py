"""What the router knows of a model: its name, how it reads text, and its defaults."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.adapter import Adapter, AdapterFiles
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import config_digest, tokenizer_digest
from splitserve.common.spec.towers import read_vision
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.chat_template import ChatTemplate, load_template
from splitserve.router.text.control_tokens import ControlTokens
from splitserve.router.text.image_prompts import ImagePrompts
from splitserve.router.text.markup import ReplyMarkup
from splitserve.router.text.thinking_formats import THINK_TAGS, ThinkingFormat
from splitserve.router.text.tokenizer import Tokenizer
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


class FixedAdapter(NamedTuple):
    adapter: Adapter
    outline: bytes


@dataclass(frozen=True)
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
    thinking_format: ThinkingFormat = THINK_TAGS
    adapters: dict[str, FixedAdapter] = field(default_factory=dict)  # those of --lora, by name
    images: ImagePrompts | None = None  # unless it takes only text
    media_hosts: tuple[str, ...] = ()

    @cached_property
    def control_tokens(self) -> ControlTokens:
        markup = ReplyMarkup("optional", self.tool_format, thinking_format=self.thinking_format)
        source = self.chat_template.source if self.chat_template else ""
        of_images = self.images.spellings if self.images else ()
        return ControlTokens(self.tokenizer, source, markup.markers, of_images)

    @classmethod
    def load(cls, settings: ServingSettings) -> "ServedModel":
        checkpoint = Checkpoint.locate(settings.model, settings.revision)
        tokenizer = Tokenizer.load(checkpoint)
        special_tokens = _special_tokens(checkpoint)
        template = load_template(
            checkpoint, settings.chat_template, special_tokens, settings.tool_format, tokenizer
        )
        tool_format = template.tool_format if template else None
        config = parse_config(_ModelConfig, checkpoint.read_json("config.json"), "config.json")
        file = "generation_config.json"
        values = checkpoint.read_json(file)
        # Without sampling, the sampling values were never in use and may be anything.
        schema = _GreedyConfig if values.get("do_sample") is False else _GenerationConfig
        generation = parse_config(schema, values, file)
        # Checkpoints disagree about where the end of a turn is declared, so every place counts.
        # But a config may keep its class's default, as MiniMax's in NVFP4 do, which spells text.
        eos_ids = {*(generation.ids() or config.ids()), *filter(tokenizer.is_added, config.ids())}
        ends = (
            special_tokens.get("eos_token", ""),
            *(tool_format.stop_tokens if tool_format else ()),
        )
        eos_ids |= {token for token in map(tokenizer.token_id, ends) if token is not None}
        vision = read_vision(checkpoint, settings.language_model_only)
        return cls(
            name=settings.name,
            config_digest=config_digest(checkpoint),
            tokenizer_digest=tokenizer_digest(checkpoint),
            tokenizer=tokenizer,
            chat_template=template,
            eos_ids=frozenset(eos_ids),
            sampling_defaults=generation.model_dump(exclude={"eos_token_id"}, exclude_none=True)
            | settings.model_dump(include={"logprobs_mode"}, exclude_none=True),
            tool_format=tool_format,
            thinks=tokenizer.added_id(THINK_TAGS.end) is not None
            or bool(template and template.shows_thinking),
            thinking_format=template.thinking_format if template else THINK_TAGS,
            adapters=_fixed_adapters(settings.lora),
            images=ImagePrompts(vision, tokenizer, template.render)
            if vision and template
            else None,
            media_hosts=settings.media_hosts,
        )


def _fixed_adapters(pairs: tuple[str, ...]) -> dict[str, FixedAdapter]:
    adapters = {}
    for name, _, path in (pair.partition("=") for pair in pairs):
        if name in adapters:
            raise StartupError(f"--lora: {name!r} names two adapters. Rename one.")
        try:
            files = AdapterFiles.locate(path)
            adapters[name] = FixedAdapter(files.identify(), files.outline())
        except (StartupError, OSError) as error:
            raise StartupError(f"--lora {name}: {error}") from None
    return adapters


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}. Older checkpoints store each as an object."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in checkpoint.read_json(file).items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                tokens[name] = content
    return tokens
