"""One request from text to events: prepare, dispatch, fail over, detokenise and parse.

It uses `telemetry`, `grammar` and below, and sees workers through a small interface: `Workers`, in
`failover_driver`. Only this package knows that a request has moved.
"""
