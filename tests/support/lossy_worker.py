"""The command line, with KV events that go astray while the file $LOSSY_EVENTS exists."""

import os
from pathlib import Path

import zmq

from splitserve.__main__ import main

send = zmq.Socket.send_multipart


def send_or_lose(socket, frames, *arguments, **options):
    if socket.type == zmq.PUB and Path(os.environ["LOSSY_EVENTS"]).exists():
        match int.from_bytes(frames[1]) % 5:
            case 0:
                return None
            case 2:
                frames = [*frames[:2], frames[2][:-1]]
    return send(socket, frames, *arguments, **options)


zmq.Socket.send_multipart = send_or_lose
main()
