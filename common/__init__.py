"""What the services share, in layers. A package may import only those listed before it.

base, telemetry, checkpoint, spec, config, device | rpc, parallel, models | cache | sampling,
scheduler, runner, speculation, engine, wire, transfer, disk, worker.
"""
