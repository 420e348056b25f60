"""Schedule, run, commit: the same loop for prefill, decode, aggregated and offline use.

Services see `EngineLoop`: they submit a request, send commands through its `RequestHandle` and
`Inbound`, and read `events`. Only this package and `scheduler` touch a `Sequence`. It uses
`speculation` and below.
"""
