"""What a process tells its operator: logs, traces, progress and rates.

It uses `base`.
"""
