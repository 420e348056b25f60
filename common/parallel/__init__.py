"""One worker as several processes: who holds what, and how they stay in step."""
