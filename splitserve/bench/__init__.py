"""Benchmarks. Each measures a peer in the same run, and reports a ratio."""
