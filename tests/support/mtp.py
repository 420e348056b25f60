"""Checkpoints with multi-token-prediction layers, and what `transformers` drafts with them.

A module's layers are those of a second, shorter model of the same family, saved under other names.
"""

import contextlib
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import (
    WITH_TOWERS,
    auto_model,
    edited_weights,
    randomise,
    save_tiny_checkpoint,
)


class Layout(NamedTuple):
    """Names are those of published checkpoints. {n} is the number of the target's layers."""

    config: dict  # that declares the module
    block: dict  # makes a model of the module's layers alone
    layers: str  # the prefix of each of them
    final_norm: str
    fusion: tuple[str, str, str]  # the names of enorm, hnorm and eh_proj
    mlp_norm: str = "post_attention_layernorm"
    before_norm: bool = False  # it reads hidden states as they enter the final norm


_APPENDED = Layout(
    {"num_nextn_predict_layers": 1},
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "model.layers.{n}.",
    "model.layers.{n}.shared_head.norm",
    ("model.layers.{n}.enorm", "model.layers.{n}.hnorm", "model.layers.{n}.eh_proj"),
)
_QWEN = Layout(
    {},
    {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "mtp.layers.0.",
    "mtp.norm",
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"),
)
LAYOUTS = {
    "deepseek_v3": _APPENDED,
    "glm4_moe": _APPENDED,
    "deepseek_v32": _APPENDED,
    "glm_moe_dsa": _APPENDED._replace(block=_APPENDED.block | {"indexer_types": ["full"]}),
    "mimo_v2_flash": Layout(
        {},
        {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]},
        "model.mtp.layers.0.",
        "model.mtp.layers.0.final_layernorm",
        tuple(f"model.mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")),
        "pre_mlp_layernorm",
        before_norm=True,
    ),
    "qwen3_next": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "nemotron_h": Layout(
        {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
        {"hybrid_override_pattern": "*E"},
        r"mtp.layers.\g<1>.",
        "mtp.layers.1.final_layernorm",
        ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj"),
    ),
}


class WithMtp:
    """The checkpoint is in `folder`."""

    def __init__(self, parent, family, save=save_tiny_checkpoint, **options):
        self._layout = layout = LAYOUTS[family]
        self.folder = save(parent / "target", family, **options)
        text, _ = WITH_TOWERS.get(family, (family, None))
        self._block_folder = save(parent / "block", text, **options | layout.block | {"seed": 1})
        config = self.folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | layout.config))
        self.target, self.block = load_model(self.folder), load_model(self._block_folder)
        norm, eps = type(_final_norm(self.block)), getattr(self.block.config, "rms_norm_eps", 1e-5)
        sizes = SimpleNamespace(hidden_size=self.block.config.hidden_size, rms_norm_eps=eps)
        self.module = MtpLayer(sizes, lambda *_: _Layers(self.block), norm, 0, use_post_norm=False)
        with torch.no_grad():
            for name, parameter in self._fusion().items():
                randomise(name, parameter)
        self.save()

    def save(self):
        """After a change to `module` or `block`."""
        self.block.save_pretrained(self._block_folder)
        block = safetensors.torch.load((self._block_folder / "model.safetensors").read_bytes())
        layout, n = self._layout, self.target.config.get_text_config().num_hidden_layers
        with edited_weights(self.folder) as weights:
            for name, tensor in block.items():
                if match := re.match(r".*?\.layers\.(\d+)\.", name):
                    own = name[match.end() :].replace("post_attention_layernorm", layout.mlp_norm)
                    weights[match.expand(layout.layers.format(n=n)) + own] = tensor
            others = [*self._fusion().values(), _final_norm(self.block).weight]
            for name, parameter in zip([*layout.fusion, layout.final_norm], others, strict=True):
                weights[f"{name.format(n=n)}.weight"] = parameter.detach().clone()

    def draft_logits(self, tokens, steps):
        """The target has seen all but the last `steps` tokens. A row after each of those."""
        ids, rows, unnormed = torch.tensor([tokens]), [], []
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            for model in (self.target, self.block) * self._layout.before_norm:
                norm = _final_norm(model)
                hooks.enter_context(norm.register_forward_pre_hook(lambda _, x: unnormed.extend(x)))
            hidden = self.target.base_model(ids[:, :-steps], use_cache=False).last_hidden_state
            hidden = unnormed.pop() if unnormed else hidden
            for _ in range(steps):
                last = self.next_hidden(ids[:, 1 : hidden.shape[1] + 1], hidden)[:, -1:]
                hidden = torch.cat([hidden, unnormed.pop()[:, -1:] if unnormed else last], dim=1)
                rows.append(self.target.lm_head(last)[0])
        return torch.cat(rows)

    def next_hidden(self, next_ids, hidden):
        embedded = self.target.get_input_embeddings()(next_ids)
        return self.module(embedded, hidden, None, None, None, None)

    def _fusion(self):
        return {name: getattr(self.module, name).weight for name in ("enorm", "hnorm", "eh_proj")}


class _Layers(torch.nn.Module):
    """All of a model's layers and its final norm, in the place of `MtpLayer`'s one layer."""

    def __init__(self, model):
        super().__init__()
        self.layers = model.base_model

    def forward(self, hidden, **_):
        return self.layers(inputs_embeds=hidden, use_cache=False).last_hidden_state


def load_model(folder):
    return auto_model(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def _final_norm(model):
    return next(module for name, module in model.base_model.named_children() if "norm" in name)
