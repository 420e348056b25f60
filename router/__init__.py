"""Client APIs, text in and out, and the choice of workers. Never imports torch."""
