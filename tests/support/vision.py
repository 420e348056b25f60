"""Pictures, small random models that see, and what `transformers` says of them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence
from splitserve.router.api.openai.messages import ChatFields, ChatMessage
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text import prompts
from splitserve.router.text.served_model import ServedModel
from tests.support.checkpoints import auto_model, randomise, tiny_config, tiny_tokenizer
from tests.support.oracle import Oracle

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOKENS = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>"]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or 'SPELLING' }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_LAYERS = {"hidden_size": 32, "intermediate_size": 45, "patch_size": 4}
_SIGLIP = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _LAYERS | {
    "depth": 3, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}  # fmt: skip
_GEMMA4 = _SIGLIP | {
    "num_key_value_heads": 1, "head_dim": 12, "position_embedding_size": 256,
    "use_clipped_linears": True, "standardize": True, "pooling_kernel_size": 2,
}  # fmt: skip
FAMILIES = ["idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4"]


def _parts_of(family, image, boi, eoi):
    """The keys of the whole and of the text, the image processor, and the template's spelling."""
    if family in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
        keys = {"vision_config": _SIGLIP | {"image_size": 24}, "image_token_id": image}
        return keys, {}, transformers.Idefics3ImageProcessorPil(**sizes), "<image>"
    if family == "gemma3":
        keys = {"vision_config": _SIGLIP | {"image_size": 40}, "mm_tokens_per_image": 25}
        keys |= {"image_token_index": image, "boi_token_index": boi, "eoi_token_index": eoi}
        size = {"height": 40, "width": 40}
        return keys, {}, transformers.Gemma3ImageProcessorPil(size=size), "<boi>"
    if family == "gemma4":
        keys = {"vision_config": _GEMMA4, "image_token_id": image}
        keys |= {"boi_token_id": boi, "eoi_token_id": eoi}
        processor = transformers.Gemma4ImageProcessorPil(
            patch_size=4, max_soft_tokens=70, pooling_kernel_size=2
        )
        return keys, {"use_bidirectional_attention": "vision"}, processor, "<image>"
    keys = {"vision_config": _QWEN, "image_token_id": image}
    keys |= {"vision_start_token_id": boi, "vision_end_token_id": eoi}
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
    text = {"head_dim": 16, "rope_parameters": rope}
    if family == "qwen3_5":
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    else:
        text["model_type"] = f"{family}_text"
    size = {"shortest_edge": 256, "longest_edge": 2500}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    return keys, text, processor, "<boi><image><eoi>"


def save_seeing_checkpoint(folder, family, seed=0):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _TOKENS})
    ids = tokenizer.convert_tokens_to_ids(_TOKENS[:3])
    keys, text, processor, spelling = _parts_of(family, *ids)
    if family in ("idefics3", "smolvlm"):
        text = tiny_config("llama", pad_token_id=0)
    else:
        text = tiny_config(family, **text).text_config
    tied = getattr(text, "tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, tie_word_embeddings=tied, **keys
    )
    torch.manual_seed(seed)
    model = auto_model(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            randomise(name, parameter)
            if family == "gemma4" and "q_norm" in name:
                parameter *= len(parameter) ** -0.5
            elif parameter.ndim > 3:  # a convolution
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("put_max", "put_min", "std_bias", "std_scale")):
                buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE.replace("SPELLING", spelling)
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, size=(70, 50)):
    """Smooth enough to survive resizing."""
    noise = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts, role="user"):
    """A message in OpenAI's shape, of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def served(folder, **settings):
    return ServedModel.load(ServingSettings(model=str(folder), **settings))


def encoded(model, *messages):
    chat = ChatFields().conversation([ChatMessage.model_validate(one) for one in messages])
    return prompts.encode(chat, model, None, 8192, ValueError)


def generate_seeing(engine, requests, params):
    """Takes what `encoded` gives, and returns the finished sequences."""
    sequences = [Sequence(EngineRequest(r.tokens, params, images=r.images)) for r in requests]
    for sequence in sequences:
        engine.add(sequence)
    for _ in range(2000):
        if all(sequence.finished for sequence in sequences):
            return sequences
        engine.step()
    raise AssertionError("the engine is stuck")


class SeeingOracle(Oracle):
    def __init__(self, folder):
        super().__init__(folder)
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def greedy_with(self, images, prompt, count):
        config, inputs = self._model.config, dict(self._processor([images], return_tensors="pt"))
        for unused in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(unused, None)
        if config.model_type not in ("idefics3", "smolvlm"):
            name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
            inputs[name] = (torch.tensor([prompt]) == config.image_token_id).long()
        return self.greedy(prompt, count, **inputs)
