"""The programs that checks run. Each is a process of its own."""
