"""Architectures as data: a config goes in, and a `ModelSpec` and each rank's share come out.

It uses `checkpoint` and below, and never torch.
"""
