"""One worker as several processes: how its ranks meet, and what they send each other.

It uses `device`, `rpc` and below.
"""
