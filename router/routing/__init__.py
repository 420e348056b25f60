"""Where a request goes. Nothing here does I/O or reads a clock, so a simulator can run it."""
