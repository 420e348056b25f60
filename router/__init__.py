"""Client APIs, text, and the choice of workers, in layers. It never imports torch.

A package may import only those listed before it: routing, core, text, grammar, telemetry, pipeline,
fleet, http, api. `service` wires them together.
"""
