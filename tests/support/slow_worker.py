"""The command line, but its steps crawl while the file $CRAWL exists, so that a test can act."""

import os
import time
from pathlib import Path

from splitserve.__main__ import main
from splitserve.common.engine import image_features
from splitserve.common.engine.engine import Engine


def slowed(function, seconds):
    def slowly(*arguments):
        time.sleep(seconds * Path(os.environ["CRAWL"]).exists())
        return function(*arguments)

    return slowly


Engine.launch = slowed(Engine.launch, 0.05)
image_features._advance = slowed(image_features._advance, 0.15)
main()
