"""Structured output: what a client asks for, as a grammar that the workers can trust."""
