"""Schedule, run, commit: the same loop for prefill, decode, aggregated and offline use.

It uses `speculation` and below.
"""
