"""One log format for every process."""

import logging


def configure_logging(process: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {process:<9} %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("splitserve").setLevel(level.upper())
    for handler in logging.getLogger().handlers:
        handler.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error when a client hangs up just as a call's status is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    return not (record.name.startswith("grpc.") and type(error).__name__ == "ExecuteBatchError")
