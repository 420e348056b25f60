"""What a process with no secret gets from the ports of the servers that these tests start."""

import contextlib
import importlib
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgspec
import psutil
import pytest
import zmq

from splitserve.common.base.resources import cache_folder
from splitserve.common.sampling.params import SamplingParams
from splitserve.supervisor.tokens import saved_token
from tests.support.processes import TINY_STACK_FLAGS, channel_to, eventually, up
from tests.support.programs import REPOSITORY
from tests.support.workers import WorkerProcess

# Every prompt repeats these.
TOKENS = [101, 7, 93, 18, 66, 120, 45, 12]
DESCRIBE = "/splitserve.v1.Worker/Describe"


def family_of(process):
    return [psutil.Process(process.popen.pid), *process.descendants()]


def ports_of(process):
    """The gRPC and the ZMQ addresses, known by how they greet. HTTP, UCX and Gloo say nothing."""
    ports = {
        listener.laddr.port
        for member in family_of(process)
        for listener in member.net_connections("tcp")
        if listener.status == psutil.CONN_LISTEN
    }

    def greeting(port):
        with socket.create_connection(("127.0.0.1", port), timeout=3) as connection:
            with contextlib.suppress(TimeoutError):
                return connection.recv(9)
            return b""

    with ThreadPoolExecutor(len(ports)) as threads:
        greetings = dict(zip(ports, threads.map(greeting, ports), strict=True))
    http2 = [f"127.0.0.1:{port}" for port, said in greetings.items() if said[3:4] == b"\x04"]
    zmtp = [f"127.0.0.1:{port}" for port, said in greetings.items() if said[:1] == b"\xff"]
    return http2, zmtp


def overheard(addresses, serve):
    """All that subscribers and pullers receive, once each has been admitted or turned away."""
    endings = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        poller = zmq.Poller()
        for address in addresses:
            for kind in (zmq.SUB, zmq.PULL):
                poller.register(reader := stack.enter_context(context.socket(kind)), zmq.POLLIN)
                reader.linger = 0
                if kind == zmq.SUB:
                    reader.subscribe(b"")
                with reader.get_monitor_socket(endings) as monitor:
                    reader.connect(f"tcp://{address}")
                    assert monitor.poll(60_000)
                    reader.disable_monitor()
        heard = b""
        for number in range(3):
            serve([number + 20, *TOKENS * 6])
            while ready := poller.poll(100):
                heard += b"".join(b"".join(reader.recv_multipart()) for reader, _ in ready)
    return heard


def internal_methods():
    for source in (REPOSITORY / "protos/splitserve/v1").glob("*.proto"):
        file = importlib.import_module(f"splitserve.protos.v1.{source.stem}_pb2").DESCRIPTOR
        for service in file.services_by_name.values():
            if service.name != "Inference":
                yield from (f"/{service.full_name}/{call.name}" for call in service.methods)


def status_of(channel, method):
    call = channel.stream_stream(method)(iter([b""]), timeout=60)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code()


def assert_tells_nothing(server, grpc_ports, zmq_ports):
    http2, zmtp = ports_of(server.process)
    assert (len(http2), len(zmtp)) == (grpc_ports, zmq_ports)
    assert overheard(zmtp, lambda prompt: server.complete(prompt, max_tokens=2)) == b""
    for address in http2:
        with grpc.insecure_channel(address) as channel:
            codes = {status_of(channel, method).name for method in internal_methods()}
        assert codes == {"UNIMPLEMENTED" if address == server.grpc else "UNAUTHENTICATED"}
    for worker in server.workers():
        with channel_to(worker["address"]) as channel:
            assert status_of(channel, DESCRIBE) == grpc.StatusCode.OK
    eventually(lambda: all(worker["index"]["blocks"] for worker in server.workers()))


def test_a_default_up_tells_a_process_with_no_secret_nothing(stack):
    assert_tells_nothing(stack, grpc_ports=3, zmq_ports=2)


@pytest.mark.slow
def test_nor_does_one_whose_workers_have_two_ranks(tiny):
    with up(tiny, "--tp=2", "--disagg=always", *TINY_STACK_FLAGS) as server:
        assert_tells_nothing(server, grpc_ports=7, zmq_ports=4)


def test_the_same_listener_hears_the_prompts_where_a_port_was_named_for_them(tiny):
    with WorkerProcess("decode", tiny, "--kv-events-port=0") as worker:
        worker.worker_address()
        _, zmtp = ports_of(worker)
        heard = overheard(zmtp, lambda p: worker.generate([(p, SamplingParams(max_tokens=2))]))
    assert msgspec.msgpack.encode(TOKENS)[1:] in heard


def test_the_token_that_up_makes_is_shown_to_no_other_user(stack):
    [token] = {saved_token(worker["address"]) for worker in stack.workers()}
    assert len(token) == 64
    assert not [word for p in family_of(stack.process) for word in p.cmdline() if token in word]
    assert token not in stack.process.output + stack.http.get("/v1/workers").text
    files = list((cache_folder() / "tokens").iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
