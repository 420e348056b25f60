"""Trains a model with GRPO to answer briefly, with a running server making the rollouts.

splitserve up HuggingFaceTB/SmolLM2-135M-Instruct --disagg always
python examples/grpo.py http://127.0.0.1:8000 HuggingFaceTB/SmolLM2-135M-Instruct

It needs `transformers` and `httpx`, and the server must be on this machine, to read the weights
that it saves. Two runs print the same lines, even if a worker dies during one.
"""

import argparse
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers

Reply = tuple[list[int], list[float]]

QUESTIONS = ["Name a fruit.", "Name a planet.", "Name a colour.", "Name an animal."]
GROUP, MAX_TOKENS = 6, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("model")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

server = httpx.Client(base_url=options.url, timeout=600)
policy = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
# Far smaller steps would vanish when the server rounds the weights to bfloat16.
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-4)


def post(path: str, **body: object) -> Any:
    return server.post(path, json=body).raise_for_status().json()


def roll_out(question: str, seed: int) -> tuple[list[int], list[Reply]]:
    """A prompt, and a group of replies with the logprobs that they were drawn with."""
    messages = [{"role": "system", "content": "Hello."}, {"role": "user", "content": question}]
    prompt = post("/tokenize", messages=messages)["tokens"]
    sampling = {"n": GROUP, "max_tokens": MAX_TOKENS, "temperature": 1, "top_p": 1, "seed": seed}
    scoring = {"logprobs": 0, "logprobs_mode": "processed_logprobs", "return_token_ids": True}
    choices = post("/v1/completions", prompt=prompt, **sampling, **scoring)["choices"]
    return prompt, [(one["token_ids"], one["logprobs"]["token_logprobs"]) for one in choices]


def learn_from(prompt: list[int], replies: list[Reply]) -> float:
    """Adds the gradient of one group's clipped objective, and returns its mean reward."""
    rewards = torch.tensor([1 - len(tokens) / MAX_TOKENS for tokens, _ in replies])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    tokens, old, mask = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        for rows in (*zip(*replies, strict=True), [[1.0] * len(ids) for ids, _ in replies])
    )
    inputs = torch.cat([torch.tensor([prompt]).expand(GROUP, -1), tokens[:, :-1]], dim=1)
    logits = policy(inputs, logits_to_keep=tokens.shape[1]).logits
    ratio = (logits.log_softmax(dim=2).gather(2, tokens[..., None])[..., 0] - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    (-(gain * mask).sum() / (GROUP * MAX_TOKENS)).backward()
    return float(rewards.mean())


with tempfile.TemporaryDirectory() as checkpoints:
    for step in range(options.steps):
        seeds = (1000 * (1000 * options.seed + step) + n for n in range(len(QUESTIONS)))
        groups = list(map(roll_out, QUESTIONS, seeds))
        reward = sum(learn_from(*group) for group in groups) / len(groups)
        optimizer.step()
        optimizer.zero_grad()

        policy.save_pretrained(folder := Path(checkpoints, str(step)))
        version = post("/update_weights", weight_dir=str(folder))["weight_version"]
        # A worker that restarts needs only the latest.
        shutil.rmtree(Path(checkpoints, str(step - 1)), ignore_errors=True)
        rollouts = hashlib.sha256(json.dumps(groups).encode()).hexdigest()[:16]
        print(
            f"step {step}: reward {reward:.3f}, rollouts {rollouts}, weights {version}", flush=True
        )
    post("/update_weights", weight_dir=options.model)  # as the last folder is about to go
