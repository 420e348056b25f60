"""Drafts of the next tokens, which a step then checks. They never change the output.

`Speculator` is all that the engine and the scheduler see. Behind it is a `Proposer`: n-gram lookup,
or a `Drafter` with one of the models in `methods`. It uses `runner` and below.
"""
