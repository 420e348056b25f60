"""Sequences, and the choice of what each step computes and who holds which blocks.

`cache_manager` is all that the rest sees of the cache, and `groups` has a file for each retention.
It uses `cache`, `sampling` and below, and touches no tensor.
"""
