"""One module per model family: each turns a config into a `ModelSpec`."""
