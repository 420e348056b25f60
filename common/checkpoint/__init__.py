"""A model's files: finding them on the hub, on disk or in a bucket, and reading their tensors.

It uses `base` and `telemetry`.
"""
