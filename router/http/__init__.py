"""What the HTTP APIs share: routes, keys, JSON bodies, streamed replies and the OpenAPI document.

`api.HttpApi` is the base of each. It uses `fleet` and below.
"""
