"""Obtains a prompt's state and generates from it."""
