"""One log format for every process."""

import logging


def configure_logging(process: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {process:<9} %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("splitserve").setLevel(level.upper())
