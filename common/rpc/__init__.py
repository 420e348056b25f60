"""gRPC plumbing shared by all three services."""
