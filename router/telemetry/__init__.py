"""What the router tells its operator: metrics, traces, logs and the status page."""
