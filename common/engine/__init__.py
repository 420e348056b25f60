"""Continuous batching, the same for prefill, decode and aggregated serving."""
