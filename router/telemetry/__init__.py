"""What the router tells its operator of requests: metrics, traces, logs and activity.

It uses `core`.
"""
