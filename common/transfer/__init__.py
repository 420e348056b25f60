"""Moving cached state: an owner exports it under a lease, and a reader plans and pulls it.

`export` and `pull` are a lease's two sides. It uses `wire` and below.
"""
