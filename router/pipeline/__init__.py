"""One request from text to events: prepare, dispatch, fail over, detokenise and parse.

It uses `telemetry`, `grammar` and below, and sees workers through a small interface.
"""
