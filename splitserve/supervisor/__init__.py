"""Runs a router and its workers as child processes."""
