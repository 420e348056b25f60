"""What a process tells its operator: logs, traces, progress, rates and draft counts.

It uses `base`.
"""
