import subprocess
import sys

SCRIPT = """
import logging
from grpc._cython import cygrpc
from splitserve.common.telemetry.logs import configure_logging

configure_logging("test", "info")
logger = logging.getLogger(cygrpc.__name__)
logger.error("hung up", exc_info=cygrpc.ExecuteBatchError())
logger.error("a bug", exc_info=ValueError())
"""


def test_a_client_that_hangs_up_as_its_call_ends_is_no_error_and_other_errors_are():
    log = subprocess.run(
        [sys.executable, "-P", "-c", SCRIPT], capture_output=True, text=True
    ).stderr
    assert ("hung up" in log, "a bug" in log) == (False, True)
