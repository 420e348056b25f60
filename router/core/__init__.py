"""The request, the events of its reply, errors and settings.

It uses `routing`.
"""
