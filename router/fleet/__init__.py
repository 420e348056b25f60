"""The workers: discovery, health, their cache feeds and the calls to them.

It uses `pipeline` and below.
"""
