"""Computes prompts and exports them."""
