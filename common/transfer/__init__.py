"""Moving cached state: an owner exports it under a lease, and a reader plans and pulls it.

It uses `wire` and below.
"""
