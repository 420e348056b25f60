"""What `transformers` says a model generates."""

import torch
import transformers

from tests.support.checkpoints import auto_model


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(folder)
        # Its grouped matmul refuses experts of an odd width, and its fused attention caps nothing.
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        self._model = auto_model(config).from_pretrained(
            folder, dtype=dtype, experts_implementation="eager", attn_implementation=attention
        )
        self._model.generation_config.eos_token_id = None

    def greedy(self, prompt, count, **inputs):
        """The tokens, and [count, vocab] log probabilities."""
        ids = torch.tensor([prompt])
        out = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            output_logits=True,
            return_dict_in_generate=True,
            **inputs,
        )
        return out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).log_softmax(-1)

    def outputs(self, requests):
        """For (prompt, sampling parameters) pairs: the greedy tokens, and their logprobs."""
        replies = [self.greedy(prompt, params.max_tokens) for prompt, params in requests]
        return [(tokens, logprobs.max(dim=1).values.tolist()) for tokens, logprobs in replies]

    def logprobs(self, tokens):
        """[len(tokens), vocab]: after each token, from one pass with no cache."""
        with torch.no_grad():
            return self._model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    def routes(self, tokens):
        """[len(tokens)][layers with experts][top k], each in ascending order."""
        layers = []
        for name, module in self._model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(
                    lambda _, given: layers.append(given[1].sort().values)
                )
        self.logprobs(tokens)
        return torch.stack(layers, dim=1).tolist()
