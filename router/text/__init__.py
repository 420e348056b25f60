"""Text in and out: the tokenizer, chat templates, stop strings, thinking and tool calls.

It uses `core`.
"""
