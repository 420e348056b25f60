"""Moving cached state: an owner exports it under a lease, and a reader plans and pulls it.

`export` and `pull` are a lease's two sides. `pairing` and `planner` are pure, and turn what an
owner announces into byte ranges. `reader` has a transport move those. It uses `wire` and below.
"""
