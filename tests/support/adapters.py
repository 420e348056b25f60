"""Adapters that `peft` writes for a tiny checkpoint, and what it computes with them."""

import warnings

import peft
import torch

from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.adapter import AdapterFiles
from tests.support.engines import sequence_of
from tests.support.oracle import Oracle


class AdaptedOracle(Oracle):
    """By default it adapts every linear layer, the head and any stacks of experts."""

    def __init__(self, base, folder, seed=0, **options):
        super().__init__(base)
        model, self.folder = self._model, folder
        linear = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
        if model.config.model_type in ("mamba2", "nemotron_h"):  # peft refuses it in these
            linear = {name for name in linear if not name.endswith("out_proj")}
        linear = {name for name in linear if not name.endswith("router")}  # it gives a tuple
        linear = {name for name in linear if not name.endswith("o_a_proj")}  # peft cannot group
        stacks = {n for n, p in model.named_parameters() if p.ndim == 3 and ".experts." in n}
        usual = {"r": 4, "target_modules": sorted(linear), "target_parameters": sorted(stacks)}
        config = peft.LoraConfig(**usual | options, task_type="CAUSAL_LM")
        with warnings.catch_warnings(action="ignore"):
            self._model = peft.get_peft_model(model, config).eval()
            torch.manual_seed(seed)
            for name, parameter in self._model.named_parameters():
                if ".lora_" in name:
                    torch.nn.init.normal_(parameter, std=0.08)
            self._model.save_pretrained(folder)
        self.adapter = AdapterFiles.locate(str(folder)).identify()

    def greedy(self, prompt, count):
        with warnings.catch_warnings(action="ignore"):
            return super().greedy(prompt, count)


def install(engine, slot, adapter):
    staged = engine.runner.adapters.stage(adapter)
    engine.install_adapter(slot, staged)
    return staged.unread


def generate_with(engine, requests):
    """Takes (prompt, sampling parameters, adapter or None, slot)."""
    sequences = [
        sequence_of(prompt, params, namespace=CacheNamespace(adapter=adapter), adapter_slot=slot)
        for prompt, params, adapter, slot in requests
    ]
    for sequence in sequences:
        engine.add(sequence)
    while engine.step().chunks:
        pass
    return sequences
