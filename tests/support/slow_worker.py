"""The command line, but its steps crawl while the file $CRAWL exists, so that a test can act."""

import os
import time
from pathlib import Path

from splitserve.__main__ import main
from splitserve.common.engine.engine import Engine

launch = Engine.launch


def launch_slowly(*arguments):
    time.sleep(0.05 * Path(os.environ["CRAWL"]).exists())
    return launch(*arguments)


Engine.launch = launch_slowly
main()
