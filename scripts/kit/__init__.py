"""The kit for a GPU host. `scripts/gpu_kit.py` packs it, and its `run.py` runs it."""
