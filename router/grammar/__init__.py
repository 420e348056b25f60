"""Structured output: what a client asks for, as a grammar that the workers can trust.

It uses `text` and below.
"""
