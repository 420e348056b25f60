"""SmolLM3-3B's published weights, against `transformers`. It needs 6 GB of disk and 9 of memory."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from splitserve import LLM

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
CHAT = [
    {"role": "system", "content": "Answer in one sentence. /no_think /system_override"},
    {"role": "user", "content": "What is the capital of Australia, and when was it founded?"},
]


def float32_logprobs(tokens):
    """Each module is widened only while it runs, which halves the memory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM3, dtype=torch.bfloat16)
    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(lambda module, *_: module.bfloat16() and None)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(dim=1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_chat_gets_the_tokens_and_logprobs_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM3)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    # Float16 holds these weights all but exactly, and no CPU rounds the activations for it.
    with LLM(
        SMOLLM3, dtype="float16", kv_dtype="float32", kv_cache_gb=0.1, max_model_len=256
    ) as llm:
        assert llm.tokenize(CHAT) == prompt
        [reply] = llm.chat([CHAT], max_tokens=24, temperature=0, logprobs=0)
    del llm
    print(reply.text)
    assert "Canberra" in reply.text
    expected = float32_logprobs(prompt + reply.token_ids[:-1])[len(prompt) - 1 :].max(dim=1)
    assert reply.token_ids == expected.indices.tolist()
    logprobs = torch.tensor([entry.logprob for entry in reply.choices[0].logprobs])
    print(len(prompt), len(logprobs), (logprobs - expected.values).abs().max())
    assert_close(logprobs, expected.values, atol=1e-3, rtol=0)
