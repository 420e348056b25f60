"""Small random checkpoints, saved by `transformers`."""

import json
import os
import shutil

import tokenizers
import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 331  # beyond the tokenizer's, as Qwen's is, and no multiple of anything
CONTEXT = 1024
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('unknown role ' + message.role) }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = ["the quick brown fox jumps over the lazy dog, and the user thanks the assistant"] * 4


def tiny_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_checkpoint(folder, family, seed=0, max_shard_size="1GB", **overrides):
    options = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **(options | overrides))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default weights are so small that the output hardly depends on the context, and the
    # default biases and norms would hide a loader that skips them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def copy_with(source, target, file="config.json", **changes):
    shutil.copytree(source, target)
    path = target / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return target


def flip_one_bit(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(-400, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    return folder
