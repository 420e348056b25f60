"""Errors, spans, dtypes, addresses, tasks, signals and this process's limits.

It uses nothing else of ours.
"""
