"""The process that prefill and decode share: its ranks, lifecycle and common services.

It uses all the rest of `common`.
"""
