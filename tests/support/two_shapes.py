"""A family whose layers keep KV of two shapes. As a module, the command line that knows it."""

import asyncio
from dataclasses import replace

from splitserve.__main__ import main
from splitserve.common.spec.families.qwen2 import Qwen2Config
from splitserve.common.spec.registry import FAMILIES


class TwoShapesConfig(Qwen2Config):
    """Qwen2, but every query head of the second layer has a KV head of its own."""

    def layer(self, index):
        layer = super().layer(index)
        ungrouped = replace(layer.mixer, kv_heads=self.num_attention_heads)
        return replace(layer, mixer=ungrouped) if index == 1 else layer


def with_two_shapes(qwen2, target):
    """A copy of a tiny Qwen2 that computes the same, so the original is its oracle."""
    from tests.support.checkpoints import copy_with, edited_weights

    with edited_weights(copy_with(qwen2, target, model_type="two_shapes")) as weights:
        for name, weight in weights.items():
            if name.startswith(("model.layers.1.self_attn.k_", "model.layers.1.self_attn.v_")):
                weights[name] = weight.unflatten(0, (2, -1)).repeat_interleave(3, 0).flatten(0, 1)
    return target


def _start_ranks_as_this_module():
    start = asyncio.create_subprocess_exec

    def start_this(python, *command, **options):
        arguments = command[command.index("splitserve") + 1 :]
        return start(python, "-m", "tests.support.two_shapes", *arguments, **options)

    asyncio.create_subprocess_exec = start_this


if __name__ == "__main__":
    _start_ranks_as_this_module()
    FAMILIES["two_shapes"] = TwoShapesConfig
    main()
