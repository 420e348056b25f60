"""The APIs. Each turns its wire format into a request, and events into its wire format.

None imports another. To add one over HTTP, subclass `http.api.HttpApi` in a file or folder here,
and add it to `HTTP_APIS` in service.py. They use `http` and below.
"""
