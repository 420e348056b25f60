"""Text in and out: chat templates, tokens and stop strings."""
