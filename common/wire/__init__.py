"""Our own types as protobuf messages and back, and the handshake between workers.

It uses `engine` and below. The router imports it, so it never imports torch.
"""
