"""Guesses at the next tokens, which a step then checks. They never change the output.

It uses `runner` and below.
"""
