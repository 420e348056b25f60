"""gRPC and HTTP plumbing: channels, servers, credentials and statuses.

It uses `config` and below, and knows none of our messages.
"""
