"""Text in and out: the tokenizer, chat templates, stop strings, thinking and tool calls.

`reply_parser` turns a reply's text into events, and `tool_formats/` has a class for each way to
write calls. It uses `core`.
"""
