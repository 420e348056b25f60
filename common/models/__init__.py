"""Architectures as data, and the decoder that runs them."""
