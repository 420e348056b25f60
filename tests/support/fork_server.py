"""Starts our command line from a process that has imported torch and our modules already.

Importing takes about four seconds for each rank, and the tests start hundreds. A fork is a real
process with its own pid, environment, descriptors, namespaces and exit status, and the workers and
ranks that it starts are forks too. Two things differ: its parent is the fork server, and the system
shows the fork server's command line for it. `forks_of` makes up for both.
"""

import asyncio
import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import itertools
import json
import mmap
import os
import random
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

_PRELOADED = (
    "splitserve.cli",
    "splitserve.decode_service.service",
    "splitserve.prefill_service.service",
    "splitserve.router.service",
    "splitserve.supervisor.up",
)
_FORKABLE = re.compile(r"splitserve|tests\.support\.\w+")
# Variables that take effect as Python starts or as torch is imported, which a fork is too late for.
_READ_EARLY = re.compile(r"PYTHON|LD_|MALLOC|GLIBC|PYTORCH|ATEN|OMP|MKL|CUDA|GRPC")
_START_SECONDS = 240
_MESSAGE_BYTES = 2**17

_starting = threading.Lock()
_address = None
_early_variables = {}


def can_fork(command, env):
    if sys.platform != "linux" or not _module_and_arguments(command):
        return False
    _start_server()
    return _read_early(env) == _early_variables


def forks_of(pid):
    """The living processes that it has started through the fork server, with their commands."""
    forks = {}
    for record in _records_of(pid).glob("*.json") if _address else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            forks[psutil.Process(int(record.stem))] = json.loads(record.read_text())
    return forks


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, env, files, cwd=None, new_session=False):
        """`files` maps each of the new process's descriptors to one of ours."""
        self.args, self.returncode, self._reading = command, None, threading.Lock()
        self.connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.connection.settimeout(_START_SECONDS)
        self.connection.connect(_address)
        request = {
            "namespaces_of": _without_nsenter(command)[0],
            "command": list(map(str, command)),
            "env": {name: str(value) for name, value in env.items()},
            "cwd": str(cwd or Path.cwd()),
            "descriptors": list(files),
            "new_session": new_session,
        }
        socket.send_fds(self.connection, [json.dumps(request).encode()], list(files.values()))
        self.pid = self._receive()

    def __del__(self):
        self.connection.close()

    def poll(self):
        with self._reading:
            if self.returncode is None and _is_readable(self.connection, 0):
                self.returncode = self._receive()
        return self.returncode

    def wait(self, timeout=None):
        if not _is_readable(self.connection, timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        message = self.connection.recv(32)
        assert message, "the fork server has gone"
        return int(message)


class _AsyncFork(Fork):
    """As much of `asyncio.subprocess.Process` as the supervisor uses."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._record = _records_of(os.getpid()) / f"{self.pid}.json"
        self._record.parent.mkdir(exist_ok=True)
        unfinished = self._record.with_suffix("")
        unfinished.write_text(json.dumps(self.args))
        unfinished.rename(self._record)
        self._exited = asyncio.Event()
        asyncio.get_running_loop().add_reader(self.connection, self._on_exit)

    async def wait(self):
        await self._exited.wait()
        return self.poll()

    def _on_exit(self):
        asyncio.get_running_loop().remove_reader(self.connection)
        self._record.unlink()
        self._exited.set()


def _records_of(pid):
    return Path(_address).with_name(str(pid))


def _is_readable(connection, timeout):
    poll = select.poll()  # `select` fails on a descriptor past 1023
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(None if timeout is None else 1000 * timeout))


def _without_nsenter(command):
    """The pid whose namespaces the command is to run in, and the rest of the command."""
    program, *rest = map(str, command)
    if Path(program).name == "nsenter" and rest[0].startswith("--target="):
        pid = int(rest[0].removeprefix("--target="))
        return pid, list(itertools.dropwhile(lambda word: word.startswith("--"), rest))
    return os.getpid(), [program, *rest]


def _module_and_arguments(command):
    match _without_nsenter(command)[1]:
        case [python, "-P", "-m", module, *arguments] | [python, "-m", module, *arguments]:
            if python == sys.executable and _FORKABLE.fullmatch(module):
                return module, arguments
    return None


def _read_early(env):
    return {name: value for name, value in env.items() if _READ_EARLY.match(name)}


def _start_server():
    """Once in each pytest process. It ends with that process, and kills the forks that are left."""
    global _address, _early_variables
    with _starting:
        if _address is not None:
            return
        folder = tempfile.TemporaryDirectory()  # which only our user can enter
        address = f"{folder.name}/forks"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(128)
            server = subprocess.Popen(
                [sys.executable, "-m", __name__, str(listener.fileno())],
                cwd=Path(__file__).resolve().parents[2],
                env={"TORCH_CPP_LOG_LEVEL": "ERROR"} | os.environ,  # as a rank sets it
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        atexit.register(folder.cleanup)
        atexit.register(server.communicate, timeout=_START_SECONDS)
        _address, _early_variables = address, _read_early(os.environ)


def _serve(listener):
    """Returns only in a fork, with its request and descriptors."""
    exits, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # pytest still has processes to wait for
    clients = {}
    while sys.stdin not in (ready := select.select([sys.stdin, listener, exits], [], [])[0]):
        if exits in ready:
            exits.recv(4096)
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with clients.pop(ended[0]) as client:
                    _tell(client, os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            client, _ = listener.accept()
            request, files, *_ = socket.recv_fds(client, _MESSAGE_BYTES, 16)
            if not request:  # the caller was killed
                client.close()
                continue
            # A signal must not reach the fork while it still has the server's handlers.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                for connection in (listener, exits, wake, client, *clients.values()):
                    connection.close()
                return json.loads(request), files
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            clients[pid] = client
            _tell(client, pid)
            for file in files:
                os.close(file)
    for pid in clients:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _tell(client, number):
    with contextlib.suppress(ConnectionError):
        client.send(b"%d" % number)


def _join_namespaces_of(pid):
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open() as namespace:
                failed = libc.setns(namespace.fileno(), 0)
            assert not failed, os.strerror(ctypes.get_errno())


def _become(request, files):
    if request["new_session"]:
        os.setsid()
    # Out of the way first, as one may have arrived under the number that another must get.
    above = max(*request["descriptors"], *files) + 1
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, above) for file in files]
    for file in files:
        os.close(file)
    for number, file in zip(request["descriptors"], moved, strict=True):
        os.dup2(file, number)
        os.close(file)
    try:
        _join_namespaces_of(request["namespaces_of"])
    except OSError:  # the caller has been killed, and nobody is left to tell
        os._exit(1)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    sys.modules["torch"].default_generator.seed()
    # Or every rank's cache would be at one address, and a read from the wrong one would succeed.
    with mmap.mmap(-1, 2**30 + random.randrange(2**18) * mmap.PAGESIZE, mmap.MAP_PRIVATE, prot=0):
        module, sys.argv[1:] = _module_and_arguments(request["command"])
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def _fork_our_own_commands():
    from_scratch = asyncio.create_subprocess_exec

    async def create_subprocess_exec(*command, **options):
        as_the_supervisor = options.keys() == {"env", "stdin", "pass_fds", "start_new_session"}
        if not (as_the_supervisor and can_fork(command, options["env"])):
            return await from_scratch(*command, **options)
        with open(os.devnull) as nothing:  # noqa: ASYNC230, PTH123
            files = {0: nothing.fileno(), 1: 1, 2: 2} | {n: n for n in options["pass_fds"]}
            new_session = options["start_new_session"]
            return _AsyncFork(command, options["env"], files, new_session=new_session)

    asyncio.create_subprocess_exec = create_subprocess_exec


if __name__ == "__main__":
    _listener = socket.socket(fileno=int(sys.argv[1]))
    _address, _early_variables = _listener.getsockname(), _read_early(os.environ)
    gc.disable()
    for _name in _PRELOADED:
        importlib.import_module(_name)
    gc.freeze()  # or a fork's collections would copy every page
    gc.enable()
    assert threading.active_count() == 1, "an import has started a thread, which no fork would have"
    _fork_our_own_commands()
    _become(*_serve(_listener))
