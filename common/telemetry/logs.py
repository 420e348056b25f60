"""One log format for every process."""

import json
import logging
from datetime import UTC, datetime

from splitserve.common.telemetry.scope import current_scope


def configure_logging(process: str, level: str, form: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if form == "json" else _Text(process))
    handler.addFilter(_is_news)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(form == "json")
    logging.getLogger("splitserve").setLevel(level.upper())


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {process:<9} %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """Those of the request being served, and any given as `extra={"fields": ...}`."""
    scope = current_scope()
    fields = {"request_id": scope.request_id or None, "trace_id": scope.parent.trace_id}
    fields |= getattr(record, "fields", {})
    return {name: value for name, value in fields.items() if value is not None}


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error when a client hangs up just as a call's status is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    return not (record.name.startswith("grpc.") and type(error).__name__ == "ExecuteBatchError")
