"""The settings of an engine and of a worker.

It uses `spec` and below.
"""
