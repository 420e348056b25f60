"""The client APIs. Each turns its wire format into a request, and events into its wire format.

It uses all the rest of the router.
"""
