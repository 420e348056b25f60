"""Writes the chart's values.schema.json. The flags in it come from the settings classes."""

import json
from pathlib import Path
from typing import Any

from splitserve.common.config.settings import Settings, WorkerSettings
from splitserve.router.core.settings import RouterSettings

Schema = dict[str, Any]

TARGET = Path(__file__).resolve().parents[1] / "helm/splitserve/values.schema.json"

# The chart sets these itself, or its probes and Services could not follow them.
NOT_FLAGS = {
    "model", "revision", "grpc_port", "http_port", "metrics_port", "drain_timeout",
    "encode_workers", "prefill_workers", "decode_workers", "tenants",
    "tls_cert", "tls_key", "service_tls_cert", "service_tls_key", "service_tls_ca",
    "tp", "pp", "dp", "device", "nnodes", "node_rank", "leader", "join_timeout",
}  # fmt: skip

OFF_IF_ABSENT = {"allowAnonymous", "ephemeralSize", "encode"}

TEXT: Schema = {"type": "string"}
SWITCH: Schema = {"type": "boolean"}
ANY_MAP: Schema = {"type": "object"}
TEXT_MAP: Schema = {"type": "object", "additionalProperties": TEXT}
MAPS: Schema = {"type": "array", "items": ANY_MAP}
SIZE = r"[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])"


def table(optional: bool = False, **keys: Schema) -> Schema:
    """Helm drops a key that is set to null. The templates do without maps and lists alone."""
    schema = {"type": "object", "additionalProperties": False, "properties": keys}
    needed = [key for key in keys if is_needed(keys[key]) and key not in OFF_IF_ABSENT]
    return schema if optional else schema | {"required": needed}


def is_needed(schema: Schema) -> bool:
    is_collection = "$ref" in schema or schema.get("type") in ("object", "array")
    return "required" in schema or not is_collection


def whole(minimum: int, maximum: int = 2**31 - 1) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def matching(pattern: str) -> Schema:
    return TEXT | {"pattern": f"^({pattern})$"}


def one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def flags(settings: type[Settings], *not_these: str) -> Schema:
    fields = settings.model_json_schema()["properties"]
    names = sorted(fields.keys() - NOT_FLAGS - settings.secret_names() - set(not_these))
    return table(optional=True, **{name.replace("_", "-"): flag(fields[name]) for name in names})


def flag(field: Schema) -> Schema:
    kinds = [kind for kind in field.get("anyOf", [field]) if kind.get("type") != "null"]
    kept = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "pattern")
    schema = {key: kinds[0][key] for key in kept if key in kinds[0]} if len(kinds) == 1 else {}
    if schema.get("type") == "number":  # `--set` makes a string of 0.5
        share = r"0?\.[0-9]+|1\.0+" if schema.get("maximum") == 1 else r"[0-9]*\.[0-9]+"
        schema |= {"type": ["number", "string"], "pattern": f"^({share})$"}
    return schema


def service(fewest: int, own_flags: Schema, **own: Schema) -> Schema:
    return table(
        optional=False,
        replicas=whole(fewest),
        flags=own_flags,
        resources=table(optional=True, requests=ANY_MAP, limits=ANY_MAP, claims=MAPS),
        autoscaling=table(enabled=SWITCH, maxReplicas=whole(1), metrics=MAPS),
        env=MAPS,
        podLabels=TEXT_MAP,
        podAnnotations=TEXT_MAP,
        podSpec=ANY_MAP | {"properties": {"containers": False, "volumes": False}},
        securityContext=ANY_MAP,
        **own,
    )


def worker(fewest: int, most_ranks: int = 256) -> Schema:
    return service(
        fewest,
        {"$ref": "#/definitions/workerFlags"},
        **dict.fromkeys(("tp", "pp", "dp", "nodes"), whole(1, most_ranks)),
        gpus=whole(0, 256),
        shmSize=matching(SIZE),
        surge=SWITCH,
    )


def secret(text: Schema) -> Schema:
    return table(name=TEXT, key=TEXT) | text | {"type": ["string", "object"]}


def chart_schema() -> Schema:
    port = whole(1, 65535)
    word = secret(matching(r"(\s*[!-~]+\s*)?"))  # `--set-file` keeps the file's newline
    values = table(
        model=TEXT,
        revision=TEXT,
        image=table(
            repository=matching(r"([^\s/@]+/)*[^\s/:@]+"),
            version=matching(r"(\w[\w.-]*)?"),
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets={"type": "array", "items": TEXT},
        ),
        secrets=table(
            optional=True,
            **dict.fromkeys(
                ("hubToken", "apiKey", "adminKey", "serviceToken", "responseStore"), word
            ),
            tenants=secret(TEXT),
        ),
        startupSeconds=whole(1, 10**6),
        drainSeconds=whole(1, 10**6),
        modelCache=table(
            existingClaim=TEXT,
            size=matching(f"({SIZE})?"),
            storageClass=TEXT,
            accessMode=one_of("ReadWriteMany", "ReadWriteOnce"),
            ephemeralSize=matching(f"({SIZE})?"),
        ),
        diskCache=table(
            optional=True,
            gb=whole(0),
            existingClaim=TEXT,
            storageClass=TEXT,
            accessMode=one_of("ReadWriteMany", "ReadWriteOnce"),
        ),
        keda=table(optional=True, prometheus=matching(r"(https?://\S+)?")),
        env=MAPS,
        volumes=MAPS,
        volumeMounts=MAPS,
        router=service(
            1,
            flags(RouterSettings),
            allowAnonymous=SWITCH,
            service=table(
                type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
                httpPort=port,
                grpcPort=port,
                annotations=TEXT_MAP,
            ),
        ),
        encode=worker(0, most_ranks=1),
        prefill=worker(0),
        decode=worker(1),
        networkPolicy=table(enabled=SWITCH, clients=MAPS),
        kvEvents=table(optional=True, port=whole(0, 65535 - 255), subscribers=MAPS),
        serviceMonitor=table(enabled=SWITCH, labels=TEXT_MAP),
        alerts=table(enabled=SWITCH, labels=TEXT_MAP),
        dashboard=table(enabled=SWITCH, labels=TEXT_MAP),
        ingress=table(
            enabled=SWITCH, className=TEXT, host=TEXT, tlsSecret=TEXT, annotations=TEXT_MAP
        ),
    )
    # For a chart that is part of another.
    values["properties"] |= {"global": ANY_MAP, "enabled": SWITCH}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by scripts/generate_chart_schema.py.",
        **values,
        "definitions": {"workerFlags": flags(WorkerSettings, "host")},
    }


def render() -> str:
    return json.dumps(chart_schema(), indent=2) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render())
