"""The paged KV cache: its layout, its memory and who holds each block."""
