"""Where a request goes: the index of cached blocks, costs and policies.

It uses nothing else of the router, does no I/O and reads no clock, so a simulator can run it.
"""
