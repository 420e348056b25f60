"""Cached state, by cache group: its layout, its keys, its memory and who holds each block.

It uses `parallel` and below, and knows nothing of requests.
"""
