"""The command line, with KV events that go astray while the file $LOSSY_EVENTS exists."""

import os
from pathlib import Path

from splitserve.__main__ import main
from splitserve.common.worker.event_log import EventLog

follow = EventLog.follow
is_lossy = Path(os.environ["LOSSY_EVENTS"]).exists


async def follow_and_lose(log, number):
    async for first, batches in follow(log, number):
        match first % 5 if is_lossy() else None:
            case 0:
                yield first + 1, batches[1:]
            case 2:
                yield first, [batches[0][:-1], *batches[1:]]
            case _:
                yield first, batches


EventLog.follow = follow_and_lose
main()
