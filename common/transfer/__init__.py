"""Moving cached state: an owner exports it under a lease, a reader plans and pulls it."""
