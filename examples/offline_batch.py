"""Answers a batch of questions with no server, and prints a line of JSON for each.

python examples/offline_batch.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys

import splitserve

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = [
    "Name three planets.",
    "Why is the sky blue? " * 1000,  # too long, which fails this question and no other
    "What is the capital of France?",
]

with splitserve.LLM(model, max_model_len=512, kv_cache_gb=0.25) as llm:
    results = llm.chat(questions, max_tokens=32, temperature=0)

for question, result in zip(questions, results, strict=True):
    outcome = {"error": str(result.error)} if result.error else {"answer": result.text}
    print(json.dumps({"question": question[:40], **outcome}))
