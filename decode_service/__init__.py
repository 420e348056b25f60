"""Obtains a prompt's state and generates from it.

`request` reads a call, `handoff` gets its prompt's state, `reply` turns the engine's events into
messages, and `feed` carries those to the router. It uses `common`, and never a `Sequence`.
"""
