"""Sequences, and the choice of what each step computes and who holds which blocks.

It uses `cache`, `sampling` and below, and touches no tensor.
"""
