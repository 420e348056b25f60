"""The machine: a rank's CPU or GPU, its memory, and its ways to move bytes.

It uses `config` and below.
"""
