"""An LLM server that runs prefill and decode as separate services."""
