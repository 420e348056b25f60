"""A model's files: finding them, and reading configs and weights."""
