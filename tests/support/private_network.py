"""A network namespace with only a loopback, for programs that listen on every interface.
What is mounted in it is private too.

Run as a script it holds the namespace, and relays from a Unix socket to each port it is given.
"""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from functools import partial


class PrivateNetwork:
    def __init__(self, enter, folder):
        self.enter = enter  # a prefix for commands
        self._folder = folder

    def socket_for(self, port):
        return f"{self._folder}/{port}"


@contextlib.contextmanager
def private_network(*ports):
    from tests.support.processes import Process
    from tests.support.programs import require_program

    unshare, nsenter, ip = map(require_program, ["unshare", "nsenter", "ip"])
    hold = [unshare, "--map-root-user", "--net", "--mount", sys.executable, "-I", __file__]
    with tempfile.TemporaryDirectory() as folder, Process(folder, *ports, command=hold) as holder:
        holder.wait_for("relaying")
        enter = [
            nsenter,
            f"--target={holder.popen.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
        ]
        subprocess.run([*enter, ip, "link", "set", "lo", "up"], check=True)
        yield PrivateNetwork(enter, folder)


async def _copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _connect(port, reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        answers, onward = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(reader, onward), _copy(answers, writer))


async def _relay(folder, *ports):
    for port in ports:
        await asyncio.start_unix_server(partial(_connect, int(port)), f"{folder}/{port}")
    print("relaying", flush=True)
    await asyncio.sleep(1800)


if __name__ == "__main__":
    asyncio.run(_relay(*sys.argv[1:]))
