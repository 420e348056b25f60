"""vLLM's names for our things: its flags, and the types that its offline scripts use.

It only translates, for `splitserve serve` and `LLM`. The lists follow vLLM 0.33.
"""
