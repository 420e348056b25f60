"""The engine in the caller's process, behind the same request path as a server's."""
