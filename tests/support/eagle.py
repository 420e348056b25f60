"""EAGLE-3 heads that the `speculators` package builds, runs and trains."""

import json
import random

import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import VOCAB_SIZE, randomise, tiny_tokenizer

DRAFT_IDS = torch.arange(3, VOCAB_SIZE, 2)
TASK_TOKENS = DRAFT_IDS[:20].tolist()


def make_head(target, family="llama", layers=1, ids=DRAFT_IDS, layer_config=None, **options):
    """With random weights, and the embedding of the target in that folder."""
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    layer = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB_SIZE,
        hidden_size=model.config.hidden_size,
        intermediate_size=160,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        attn_implementation="eager",
        **layer_config or {},
    )
    torch.manual_seed(1)
    head = Eagle3DraftModel(
        Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=len(ids), **options)
    )
    with torch.no_grad():
        for name, parameter in head.named_parameters():
            randomise(name, parameter)
        head.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
    kept = torch.zeros(VOCAB_SIZE, dtype=torch.bool).index_fill_(0, ids, True)
    head.load_vocab_mappings(kept, ids - torch.arange(len(ids)))
    return head, model


def save_head(head, folder, layout="speculators"):
    head.save_pretrained(folder)
    if layout == "original":
        config = json.loads((folder / "config.json").read_text())
        flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
        if taps := config.get("eagle_aux_hidden_state_layer_ids"):
            flat["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": taps}
        (folder / "config.json").write_text(json.dumps(flat))
        saved = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        renamed = {name.replace("layers.0.", "midlayer."): saved[name] for name in saved}
        del renamed["embed_tokens.weight"]
        safetensors.torch.save_file(renamed, folder / "model.safetensors")
    return folder


def draft_logits(head, model, tokens, steps):
    """[step][sequence, i]: for the token after tokens[i + 1 + step], from the target's up to i."""
    streams, norm = [], model.base_model.norm
    hook = norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    with torch.no_grad(), hook:
        streams[:0] = model(tokens, output_hidden_states=True).hidden_states[:-1]
    count = len(streams) - 1
    taps = head.config.eagle_aux_hidden_state_layer_ids or [2, count // 2, count - 3]
    features, logits = torch.cat([streams[tap][:, :-1] for tap in taps], dim=-1), []
    with head.lm_head.register_forward_hook(lambda *call: logits.append(call[-1])):
        documents = torch.arange(len(tokens)).repeat_interleave(tokens.shape[1] - 1)[None]
        positions = torch.arange(1, tokens.shape[1]).repeat(len(tokens))[None]
        packed = features.flatten(0, 1)[None], tokens[:, 1:].flatten()[None], documents
        head(*packed, position_ids=positions, ttt_steps=steps)
    return [step.view(len(tokens), tokens.shape[1] - 1, -1) for step in logits]


def task_text(seed, length):
    """A token follows from the two before it. So one token says nothing, and pairs seldom recur."""
    tokens = random.Random(seed).choices(TASK_TOKENS, k=2)
    while len(tokens) < length:
        tokens.append(_RULE[tokens[-1]][TASK_TOKENS.index(tokens[-2])])
    return tokens


_RULE = {token: random.Random(token).sample(TASK_TOKENS, 20) for token in TASK_TOKENS}


def train_pair(folder):
    """Returns the folders of a target that knows the task, and of its head."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(config)
    train(target, 400, (12, 32), lambda tokens: target(tokens, labels=tokens).loss)
    target.save_pretrained(folder / "target")
    tiny_tokenizer().save_pretrained(folder / "target")

    head, target = make_head(folder / "target", norm_before_fc=True)

    def loss(tokens):
        total, wanted = 0, torch.searchsorted(DRAFT_IDS, tokens)
        for step, logits in enumerate(draft_logits(head, target, tokens, steps=2)):
            labels = wanted[:, 2 + step :]
            total += torch.nn.functional.cross_entropy(logits[:, : labels.shape[1]].mT, labels)
        return total

    train(head, 400, (5, 32), loss)
    return folder / "target", save_head(head, folder / "head")


def train(model, steps, shape, loss):
    count, length = shape
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps)
    for step in range(steps):
        loss(torch.tensor([task_text(step * count + n, length) for n in range(count)])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
